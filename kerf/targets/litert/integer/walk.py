"""Two forms of a file run side by side, which shows at which tensors their difference enters."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from kerf.core.noise import Noise
from kerf.evaluation.task import Predict
from kerf.targets.litert.integer.flow import Flow
from kerf.utils.arrays import Array

_SAMPLES = 48
_USUAL = 1e-3
"""Eight bits leave about this share of noise in any tensor, so growth below it means little."""


def tensor_errors(
    tensors: Sequence[int], ours: Predict, theirs: Predict, batches: Sequence[Sequence[Array]]
) -> dict[int, float]:
    """Return each tensor's share of noise. Both functions give the values of all of `tensors`."""
    noises, seen = {tensor: Noise() for tensor in tensors}, 0
    for batch in batches:
        for noise, got, wanted in zip(noises.values(), ours(batch), theirs(batch), strict=True):
            noise.add(got, wanted)
        if (seen := seen + len(batch[0])) >= _SAMPLES:
            break
    return {tensor: max(noise.by_channel, noise.by_sample) for tensor, noise in noises.items()}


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
