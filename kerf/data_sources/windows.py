"""This module finds the samples that are overlapping windows of a time series, and their order.

One window follows another at a shift of s steps if its head is the other's tail: b[:-s] == a[s:].
Heads and tails are compared by a polynomial hash (Karp and Rabin, 1987).
"""

import math
from dataclasses import dataclass

import numpy as np

from kerf.core.column import Column, rows_per_chunk
from kerf.core.data import Samples
from kerf.utils.arrays import Array, generator

_BASE = 0x9E3779B97F4A7C15
"""It is odd, so it has an inverse modulo 2^64."""
_MOST_STEPS, _MOST_VALUES = 2_000_000, 20_000_000
"""These bound the draw in which the stride is looked for, to under a second."""
_FEWEST_OVERLAPS = 4
"""Blank margins and flat stretches match too, but they are all alike."""
_LINKED_SHARE = 0.4
"""Among rows of a few discrete values, chance pairs off at most 1/e^2 of them one to one."""
_IDLE_SHIFTS = 4
"""The search for missing windows ends after this many multiples of the stride have found none."""
_WHOLE_GAPS = 8
"""A series shorter than this many windows is held out whole, as gaps would eat it up."""


@dataclass(frozen=True)
class Series:
    """This tells, by row number, which series a window is from and at which step it starts."""

    numbers: Array
    starts: Array
    length: int

    def latest(self, rows: Array, count: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Tell which `count` rows to hold out, and how many steps before those each other starts.

        Each long series gives its end. The short ones are joined in a random order, and so give
        whole series.
        """
        _, numbers = np.unique(self.numbers[rows], return_inverse=True)
        starts, spans = self.starts[rows], np.zeros(numbers.max() + 1, int)
        np.maximum.at(spans, numbers, starts + self.length)
        order, offsets = random.permutation(len(spans)), np.zeros_like(spans)
        offsets[order] = np.cumsum(spans[order]) - spans[order]
        times = offsets[numbers] + starts
        lines = np.where(spans[numbers] < _WHOLE_GAPS * self.length, 0, numbers + 1)
        sizes, places = np.bincount(lines), np.empty(len(rows), int)
        places[np.lexsort((-times, lines))] = np.arange(len(rows))
        from_end = places - (np.cumsum(sizes) - sizes)[lines]
        held = np.zeros(len(rows), bool)
        held[np.lexsort((times, (from_end + 0.5) / sizes[lines]))[:count]] = True
        first_held = np.full(len(sizes), spans.sum() + self.length)
        np.minimum.at(first_held, lines[held], times[held])
        return held, first_held[lines] - times


def find_series(samples: Samples) -> Series | None:
    """Return the series of the input with the longest windows, or None if no input has any."""
    columns = [column for column in samples.inputs.values() if column.shape and not column.is_text]
    turned = [x.mapped(lambda values: values.swapaxes(1, 2)) for x in columns if len(x.shape) == 2]
    for column in sorted(columns, key=lambda x: -x.shape[0]) + turned:
        stride = _stride(column, samples.rows)
        if stride and (links := _links(column, samples.rows, stride)):
            return _series(samples.rows, *links, column.shape[0])
    return None


def _stride(column: Column, rows: Array) -> int | None:
    """Return the smallest shift at which some of a draw of the rows follow each other.

    A draw of k from n shuffled windows holds about k^2 / n neighbours.
    """
    length = column.shape[0]
    most = min(_MOST_STEPS // length, _MOST_VALUES // math.prod(column.shape)) // 2
    drawn = generator(0, "windows").permutation(rows)[: min(6 * math.isqrt(len(rows)), most)]
    drawn = np.union1d(drawn, np.intersect1d(drawn + 1, rows))
    shifts = np.arange(1, length - max(length // 8, 1) + 1)
    if not len(shifts) or not len(drawn):
        return None
    heads, tails = _hashes(column, drawn, shifts)
    others = heads != tails  # A flat window follows itself.
    places = np.intersect1d(np.where(others, heads, 0), tails, return_indices=True)[1]
    (found,) = np.nonzero(np.bincount(places % len(shifts)) >= _FEWEST_OVERLAPS)
    return int(shifts[found[0]]) if len(found) else None


def _links(column: Column, rows: Array, stride: int) -> tuple[Array, Array] | None:
    """Return the position of each window's successor, or -1, and the shift between the two."""
    successors, shifts = np.full(len(rows), -1), np.full(len(rows), stride)
    order = np.argsort(rows)
    heads, tails = (each[:, 0] for each in _hashes(column, rows[order], np.array([stride])))
    # In the order given, neighbours tell even windows that repeat. Otherwise only unique ones do.
    (earlier,) = np.nonzero(tails[:-1] == heads[1:])
    later, least = earlier + 1, _LINKED_SHARE * len(rows)
    if len(earlier) < least or len(np.unique(tails[earlier])) < min(least, 32):
        earlier, later = _pairs(tails, heads)
    if len(earlier) < least:
        return None
    successors[order[earlier]] = order[later]
    idle, length = 0, column.shape[0]
    for shift in range(2 * stride, length - length // 4, stride):  # Some windows may be missing.
        ends, starts = np.flatnonzero(successors < 0), _first_windows(successors)
        if idle == _IDLE_SHIFTS or len(ends) < 2:
            break
        earlier, later = _pairs(
            _hashes(column, rows[ends], np.array([shift]))[1][:, 0],
            _hashes(column, rows[starts], np.array([shift]))[0][:, 0],
        )
        successors[ends[earlier]], shifts[ends[earlier]] = starts[later], shift
        idle = 0 if len(earlier) else idle + 1
    return successors, shifts


def _first_windows(successors: Array) -> Array:
    return np.setdiff1d(np.arange(len(successors)), successors)


def _pairs(tails: Array, heads: Array) -> tuple[Array, Array]:
    """Return the positions of the tails and the heads that match each other and nothing else."""
    sides = []
    for hashes in (tails, heads):
        values, places, counts = np.unique(hashes, return_index=True, return_counts=True)
        sides.append((values[counts == 1], places[counts == 1]))
    (ours, our_places), (theirs, their_places) = sides
    _, earlier, later = np.intersect1d(ours, theirs, assume_unique=True, return_indices=True)
    return our_places[earlier], their_places[later]


def _series(rows: Array, successors: Array, shifts: Array, length: int) -> Series:
    """Walk along each series. A ring of windows, as a periodic signal gives, starts anywhere."""
    numbers, starts = [-1] * len(rows), [0] * len(rows)
    following, steps = successors.tolist(), shifts.tolist()
    for first in (*_first_windows(successors).tolist(), *range(len(rows))):
        place, start = first, 0
        while place >= 0 and numbers[place] < 0:
            numbers[place], starts[place] = first, start
            place, start = following[place], start + steps[place]
    by_row = np.zeros((2, rows.max() + 1), int)
    by_row[:, rows] = numbers, starts
    return Series(by_row[0], by_row[1], length)


def _hashes(column: Column, rows: Array, shifts: Array) -> tuple[Array, Array]:
    """Return, for each row and shift, a hash of the row without its last steps, and its first."""
    length, width = column.shape[0], math.prod(column.shape[1:])
    powers, inverses = (
        np.cumprod(np.full(length, base, np.uint64)) for base in (_BASE, pow(_BASE, -1, 2**64))
    )
    factors = generator(0, "steps").integers(2**63, size=width, dtype=np.uint64) * 2 + 1
    heads, tails = (np.empty((len(rows), len(shifts)), np.uint64) for _ in range(2))
    size = rows_per_chunk(column.shape)
    for start in range(0, len(rows), size):
        part = slice(start, start + size)
        values = np.ascontiguousarray(column.read(rows[part]), np.float32).view(np.uint32)
        steps = values.reshape(-1, length, width).astype(np.uint64) @ factors + 1
        steps = (steps ^ (steps >> 29)) * np.uint64(_BASE)  # Round floats end in many zero bits.
        sums = np.cumsum((steps ^ (steps >> 32)) * powers, axis=1)
        heads[part] = sums[:, length - 1 - shifts]
        tails[part] = (sums[:, -1:] - sums[:, shifts - 1]) * inverses[shifts - 1]
    return heads, tails
