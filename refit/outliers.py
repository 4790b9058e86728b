"""One corrupt cell would steer every Hessian, so its sample is left out of the compression."""

from dataclasses import replace
from typing import Any

import numpy as np

from kerf.core.data import Samples
from kerf.evaluation.subject import Subject
from kerf.nets.kernels import Kernel, watching
from kerf.nets.speedups import in_float32, in_pairs
from kerf.nets.tree import hooked
from kerf.utils.arrays import Array
from kerf.utils.console import Console

_FACTOR = 10.0
"""A sample this many times the size of the usual large ones has the weight of a hundred."""
_RAREST = 0.01
"""Values that come up in more than this share of the samples are part of the data."""
_MOST_CELLS = 4_000_000
"""The usual range of each feature is taken from at most this many values."""
_MOST_NAMED = 5


def without_outliers(subject: Subject, console: Console) -> Subject:
    """Drop them from the training and validation samples. The test samples stay as they are."""
    kept = {}
    for name in ("train", "validation"):
        samples = getattr(subject.data, name)
        if 0 < len(places := _outliers(subject, samples)) < len(samples):
            rows, origin = (
                np.sort(samples.rows[places]),
                "training" if name == "train" or samples.from_training else name,
            )
            more = f" and {len(rows) - _MOST_NAMED} more" if len(rows) > _MOST_NAMED else ""
            console.warn(
                f"Row {', '.join(map(str, rows[:_MOST_NAMED]))}{more} of the {origin} data "
                "(counting samples from 0) has a value far beyond the others, such as a code for "
                "a missing one. Compression leaves it out; check that it is right."
            )
            kept[name] = samples.select(np.delete(np.arange(len(samples)), places))
    return replace(subject, data=replace(subject.data, **kept)) if kept else subject


def _outliers(subject: Subject, samples: Samples) -> Array:
    """Heavy tails are common, so a suspect counts only if it is far out inside the model too."""
    usual = subject.data.train.draw(1024, 0, "outliers")
    if not len(suspects := _suspects(subject, samples, usual)):
        return suspects
    peaks = _peaks(subject, samples.select(suspects))
    reference = _peaks(subject, usual.select(slice(subject.affordable(5e10, 32, 1024))))
    limits = _FACTOR * np.nanquantile(reference, 1 - 2 * _RAREST, axis=0, method="lower")
    return suspects[(~(peaks <= limits) & (limits > 0)).any(axis=1)]


def _suspects(subject: Subject, samples: Samples, usual: Samples) -> Array:
    """Return the places of the samples with a value furthest outside its feature's usual range."""
    ports = zip(subject.net.inputs, samples.inputs.values(), strict=True)
    # Bytes, such as pixels, can't be far out, and reading every image would take long.
    wide = [
        i for i, (p, column) in enumerate(ports) if "float" in p.dtype and column.dtype.itemsize > 1
    ]
    if not wide:
        return np.zeros(0, int)
    cells = sum(values.size for values in usual.take(slice(1)).inputs)
    drawn, bounds = usual.take(slice(max(_MOST_CELLS // cells, 8))).inputs, []
    for index in wide:
        features = drawn[index].reshape(-1, drawn[index].shape[-1] if drawn[index].ndim > 1 else 1)
        low, high = np.quantile(
            features.astype(float), [_RAREST, 1 - _RAREST], axis=0, method="nearest"
        )
        span = np.where(high > low, high - low, (high - low).max() or 1.0)
        bounds.append(((low + high) / 2, span))
    distances = []
    for batch in samples.batches(max(_MOST_CELLS // cells // 8, 2)):
        each = [
            np.abs(batch.inputs[i] - mid) / span
            for i, (mid, span) in zip(wide, bounds, strict=True)
        ]
        distances.append(np.max([x.reshape(len(x), -1).max(axis=1) for x in each], axis=0))
    far = np.concatenate(distances)
    worst = np.argsort(-far)[: max(int(2 * _RAREST * len(far)), 4)]
    return worst[far[worst] > _FACTOR / 2]


def _peaks(subject: Subject, samples: Samples) -> Array:
    """Return, for each sample and kernel, the largest size of the kernel's product."""
    kernels = [kernel for kernel in subject.kernels if kernel.source is not None]
    peaks, start = np.zeros((len(samples), len(kernels))), 0

    def record(kernel: Kernel, x: Any) -> None:
        place, sizes = kernels.index(kernel), np.abs(kernel.rows(x) @ kernel.matrix()).max((0, 2))
        if len(sizes) % len(own) == 0:  # Otherwise the layer's rows aren't those of the samples.
            own[:, place] = np.maximum(own[:, place], sizes.reshape(len(own), -1).max(axis=1))

    hooks, size = watching(kernels, record), subject.profile.batch_size(64)
    with in_float32(subject.net), in_pairs(subject.net), hooked(hooks), np.errstate(all="ignore"):
        for batch in samples.batches(size):
            own = peaks[start : (start := start + len(batch.inputs[0]))]
            subject.net(batch.inputs)
    return peaks
