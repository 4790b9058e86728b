"""A file has no names inside, so its tensors are paired with the model's by their values.

A converter may scale a tensor's channels, and a pruned file has only some of them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from kerf.utils.arrays import Array

_POSITIONS, _PROBES, _TINY = 32, 8, 1e-30
_NARROWEST = 16
"""A pruned tensor is looked for among those with up to this many times its channels."""
_CLEAR, _UNRELATED = 0.2, 0.7
"""Under the first share of noise a pair is certain, and over the second it is none."""


class Rows(NamedTuple):
    """These are some positions of a tensor, with a column for each channel."""

    positions: tuple[int, ...]
    values: Array


class Pair(NamedTuple):
    """The file's channels `taken`, times the `factors`, stand for the model's `channels`."""

    tensor: int
    taken: Array
    channels: Array
    factors: Array
    is_narrower: bool = False

    def onto(self, theirs: Array, ours: Array) -> Array:
        """Return the model's values, with the file's in each channel that it has."""
        found = np.array(ours, np.float32)
        theirs = theirs.reshape(*found.shape[:-1], -1)
        found[..., self.channels] = theirs[..., self.taken] * self.factors
        return found


def thinned(values: Array) -> Rows:
    """Some positions of one sample's map say as much as all of them."""
    rows = values.reshape(-1, values.shape[-1])
    return Rows((len(rows),), np.array(rows[:: len(rows) // _POSITIONS | 1], np.float32))


def stacked(samples: Sequence[Rows]) -> Rows:
    """A last axis of free length holds no channels, and such a tensor is left without rows."""
    if len({each.values.shape[1] for each in samples}) > 1:
        return Rows((), np.zeros((0, 0)))
    values = np.nan_to_num(np.concatenate([each.values for each in samples]), posinf=0, neginf=0)
    return Rows(tuple(each.positions[0] for each in samples), values)


def paired(theirs: Mapping[int, Rows], ours: Mapping[int, Rows]) -> dict[int, Pair]:
    """Return the pairs by the model's tensor. Both sides are in the order of their making."""
    alike = defaultdict[tuple[int, ...], dict[int, Array]](dict)
    for number, rows in ours.items():
        if rows.values.size and np.ptp(rows.values, axis=0).any():
            alike[rows.positions][number] = rows.values
    best: dict[int, tuple[float, Pair]] = {}
    for tensor, (positions, values) in theirs.items():
        found = [*_candidates(tensor, values, alike[positions])]
        # Of equals, the model's first and the file's last are those on either side of a rounding.
        if found and (each := min(found, key=lambda x: round(x[0], 7)))[0] < _UNRELATED:
            noise, number, pair = each
            if number not in best or noise <= best[number][0] + 1e-7:
                best[number] = noise, pair
    return {number: best[number][1] for number in sorted(best)}


def _candidates(
    tensor: int, theirs: Array, ours: Mapping[int, Array]
) -> Iterator[tuple[float, int, Pair]]:
    width, least = theirs.shape[1], np.inf
    for number in (number for number, values in ours.items() if values.shape[1] == width):
        noise, pair = _fitted(tensor, theirs, ours[number], np.arange(width))
        least = min(least, noise)
        yield noise, number, pair
    wider = [
        number
        for number, values in ours.items()
        if 1 < width < values.shape[1] <= _NARROWEST * width
    ]
    if wider and least > _CLEAR:
        probes = theirs[:, np.argsort(-theirs.std(axis=0))[:_PROBES]]
        wider.sort(key=lambda number: -_correlations(probes, ours[number]).max(axis=1).mean())
        for number in sorted(wider[:3]):
            channels = linear_sum_assignment(-_correlations(theirs, ours[number]))[1]
            noise, pair = _fitted(tensor, theirs, ours[number][:, channels], channels)
            yield noise, number, pair._replace(is_narrower=True)


def _correlations(first: Array, second: Array) -> Array:
    first, second = ((x - x.mean(axis=0)) / (x.std(axis=0) + 1e-15) for x in (first, second))
    return first.T @ second / len(first)


def _fitted(tensor: int, theirs: Array, ours: Array, channels: Array) -> tuple[float, Pair]:
    """Return the share of the variance that is noise. Factors count only if they explain much."""
    both, power, own = (
        np.einsum("ij,ij->j", *x, dtype=np.float64)
        for x in ((theirs, ours), (ours, ours), (theirs, theirs))
    )
    variance = len(ours) * ours.var(axis=0, dtype=np.float64).sum() + _TINY
    plain = (power - 2 * both + own).sum() / variance
    scaled = (power - np.maximum(both, 0) ** 2 / (own + _TINY)).sum() / variance
    if plain <= 3 * scaled + 1e-6:
        return float(plain), Pair(tensor, np.arange(len(channels)), channels, np.ones(1, "f4"))
    taken = np.flatnonzero(both > 0.5 * np.sqrt(power * own))
    factors = np.sqrt(power[taken] / own[taken]).astype(np.float32)
    return float(scaled) + 1e-6, Pair(tensor, taken, channels[taken], factors)
