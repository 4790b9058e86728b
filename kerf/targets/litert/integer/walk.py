"""Two forms of a file run side by side, which shows at which tensors their difference enters."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from kerf.core.noise import Noise
from kerf.evaluation.task import Predict
from kerf.targets.litert.integer.flow import Flow
from kerf.utils.arrays import Array

_SAMPLES, _VALUES, _POSITIONS = 48, 30_000_000, 128
"""A walk takes at most this many samples, and as many as have this many values inside."""
_USUAL = 1e-3
"""Eight bits leave about this share of noise in any tensor, so growth below it means little."""


def walked(
    predict: Predict, batches: Sequence[Sequence[Array]]
) -> list[tuple[Sequence[Array], list[Array]]]:
    """Return a few batches of inputs, each with the tensors that `predict` gives for it."""
    found: list[tuple[Sequence[Array], list[Array]]] = []
    size = max(_VALUES // sum(x.size for x in predict([x[:1] for x in batches[0]])), 2)
    left = min(size, _SAMPLES)
    for batch in batches:
        if left > 0:
            found.append((inputs := [x[:left] for x in batch], predict(inputs)))
            left -= len(inputs[0])
    return found


def tensor_errors(
    tensors: Sequence[int], ours: Predict, theirs: Sequence[tuple[Sequence[Array], list[Array]]]
) -> dict[int, float]:
    """Return each tensor's share of noise. Both sides give the values of all of `tensors`."""
    noises = {tensor: Noise() for tensor in tensors}
    for inputs, values in theirs:
        for noise, got, wanted in zip(noises.values(), ours(inputs), values, strict=True):
            noise.add(*map(_thinned, (got, wanted)))
    return {tensor: max(noise.by_channel, noise.by_sample) for tensor, noise in noises.items()}


def _thinned(values: Array) -> Array:
    """Some positions of a large map say as much as all of them."""
    if values.ndim < 3 or not values.size:
        return values
    values = values.reshape(len(values), -1, values.shape[-1])
    return values[:, :: values.shape[1] // _POSITIONS | 1]


def blamed(flow: Flow, errors: dict[int, float], rounded: Collection[int]) -> list[int]:
    """Return the `rounded` tensors, first those at which the noise grows by the largest factor.

    An op that rounds nothing can still magnify an error, as a logarithm does. That is laid to the
    nearest rounded tensors before it.
    """
    blame = defaultdict[int, float](float)
    for tensor, error in errors.items():
        before = max((errors.get(t, 0.0) for t in flow.sources(tensor)), default=0.0)
        if (entered := math.log((error + _USUAL) / (before + _USUAL))) > 0:
            nearest = [t for t in flow.upstream([tensor], rounded.__contains__) if t in rounded]
            total = sum(errors.get(t, 0.0) for t in nearest)
            for each in nearest if total else ():
                blame[each] += entered * errors.get(each, 0.0) / total
    return sorted(rounded, key=lambda tensor: (-blame[tensor], tensor))
