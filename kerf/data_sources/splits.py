"""This module makes train, validation and test splits that never overlap."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kerf.core.column import as_bytes, rows_per_chunk
from kerf.core.data import Data, Samples
from kerf.core.errors import KerfError
from kerf.data_sources.windows import Series, find_series
from kerf.utils.arrays import Array, generator
from kerf.utils.console import Console

_MIN_SAMPLES = 8
"""With fewer, a split that is cut from the training samples could be left empty."""
_NAMES = {"train": "train(ing)?", "val": "val(id|idation)?|dev", "test": "test(ing)?"}

_Cut = Callable[[Samples, int, str], tuple[Array, Array]]
"""Given a count and a purpose, it returns the positions to keep and those to hold out."""


def split_named(word: str) -> str | None:
    """Return train, val or test for any usual way to write it, or else None."""
    matches = (name for name, form in _NAMES.items() if re.fullmatch(form, word.strip().lower()))
    return next(matches, None)


def split_in(name: str) -> str | None:
    """Return the one split that a word of a file's name stands for, as in adult_train."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", re.sub(r"(?i)(set|data)$", "", name))
    splits = {split for word in words if (split := split_named(word))}
    return splits.pop() if len(splits) == 1 else None


def by_split(paths: Sequence[Path]) -> dict[str, Path]:
    """Return the files or folders that are named after a split."""
    found: dict[str, Path] = {}
    for path in paths:
        if (split := split_in(path.stem)) and found.setdefault(split, path) != path:
            raise KerfError(
                f"Both {found[split]} and {path} look like the {split} split. Merge them, or "
                "rename one."
            )
    return found


def in_fixed_order(samples: Samples) -> Samples:
    """Sort the samples by their hash, since a stream may shuffle and a run must repeat."""
    keys = [weight_fingerprints(samples)] if samples.weights else []
    return samples.select(np.lexsort([*keys, fingerprints(samples, with_labels=True)]))


def make_splits(
    train: Samples, validation: Samples | None, test: Samples | None, console: Console
) -> Data:
    """Cut the missing splits from the training samples.

    The cut ignores --seed, so that runs with different seeds are judged on the same samples.
    """
    if validation is not None and test is not None:
        kept = _without(validation, test)
        if len(kept) < len(validation):
            console.warn("x_val repeats samples of x_test, so the search doesn't use those.")
        validation = kept if len(kept) else None
    for name, held_out in (("x_test", test), ("x_val", validation)):
        if held_out is not None and len(kept := _without(train, held_out)) < len(train):
            if len(kept) < _MIN_SAMPLES:
                raise KerfError(
                    f"{name} repeats x_train. Give other samples, or leave it out and Kerf holds "
                    "some back."
                )
            console.warn(
                f"{len(train) - len(kept)} samples of x_train are in {name} too: left out."
            )
            train = kept
    if len(train) < _MIN_SAMPLES:
        raise KerfError(
            f"x_train has {len(train)} samples, and Kerf needs at least {_MIN_SAMPLES}."
        )
    at_random = _completed(train, validation, test, _cut_at_random)
    if (validation is not None and test is not None) or (series := find_series(train)) is None:
        return at_random
    in_time = _completed(train, validation, test, partial(_cut_in_time, series, console))
    pairs = zip(vars(in_time).values(), vars(at_random).values(), strict=True)
    return Data(*(dataclasses.replace(own, random_rows=other.rows) for own, other in pairs))


def _completed(train: Samples, validation: Samples | None, test: Samples | None, cut: _Cut) -> Data:
    def split_off(samples: Samples, count: int, purpose: str) -> tuple[Samples, Samples]:
        kept, held = (samples.select(np.sort(each)) for each in cut(samples, count, purpose))
        return kept, dataclasses.replace(held, from_training=True)

    # The caps bound the time of an evaluation; 10,000 is the size of the MNIST and CIFAR tests.
    if test is None:
        train, test = split_off(train, min(len(train) // 5, 10_000), "test")
    if validation is None:
        count = max(len(train) // 10, min(len(train) // 4, 256))
        train, validation = split_off(train, min(count, 2_000), "validation")
    return Data(train, validation, test)


def _cut_at_random(samples: Samples, count: int, purpose: str) -> tuple[Array, Array]:
    order = generator(0, purpose).permutation(len(samples))
    return order[count:], order[:count]


def _cut_in_time(
    series: Series, console: Console, samples: Samples, count: int, purpose: str
) -> tuple[Array, Array]:
    """Hold out the latest windows, and leave out the earlier ones that share steps with them."""
    held, distances = series.latest(samples.rows, count, generator(0, purpose))
    rest = np.flatnonzero(~held)
    kept = rest[distances[rest] >= series.length]
    if len(kept) < (least := max(len(rest) // 4, min(len(rest), _MIN_SAMPLES))):
        console.warn(
            f"x_train is windows of a series that is too short to keep its {purpose} split apart "
            "from the training windows, so they overlap. Give a longer series, or x_val and x_test."
        )
        kept = rest[np.argsort(-distances[rest], kind="stable")[:least]]
    return kept, np.flatnonzero(held)


def fingerprints(samples: Samples, with_labels: bool = False) -> Array:
    """Return a 64-bit hash of each sample's inputs, whatever their dtype."""
    digests = bytearray()
    width = sum(math.prod(column.shape) for column in samples.inputs.values())
    for batch in samples.batches(min(rows_per_chunk((width,)), 256)):
        parts = [
            _as_numbers(values).reshape(len(values), -1)
            for _, values in sorted(zip(samples.inputs, batch.inputs, strict=True))
        ]
        parts += [values.reshape(len(values), -1) for values in batch.labels if with_labels]
        rows = np.ascontiguousarray(np.concatenate(parts, axis=1, dtype=np.float32))
        digests += b"".join(map(_hash, rows))
    return np.frombuffer(digests, dtype=np.uint64)


def weight_fingerprints(samples: Samples) -> Array:
    """Return a 64-bit hash of each sample's weights."""
    return fingerprints(Samples(samples.weights, {}, samples.rows))


def _hash(content: Any) -> bytes:
    return hashlib.sha1(content, usedforsecurity=False).digest()[:8]


def _as_numbers(values: Array) -> Array:
    """Replace each text by its hash, in four parts that float32 holds exactly."""
    if values.dtype.kind not in "OSU":
        return values
    hashes = b"".join(map(_hash, as_bytes(values).flat))
    return np.frombuffer(hashes, np.uint16).reshape(*values.shape, 4)


def _without(samples: Samples, others: Samples) -> Samples:
    ours, theirs = fingerprints(samples), fingerprints(others)
    # Where samples repeat within a split, as with a few categorical columns, a match is chance.
    if len(np.unique(theirs)) < 0.9 * len(theirs) or len(np.unique(ours)) < 0.9 * len(ours):
        return samples.select(slice(0, 0)) if np.array_equal(ours, theirs) else samples
    return samples.select(~np.isin(ours, theirs))
