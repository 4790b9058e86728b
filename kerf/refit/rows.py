"""A kernel's statistics take some of its rows, none of them padding, and none at any weight."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from kerf.nets.kernels import Kernel
from kerf.utils.arrays import Array

_USUAL_SHARE = 0.98
_FURTHEST = 10.0
"""A sample counts as if it were at most this many times the size of the usual large ones."""


class Picked(NamedTuple):
    rows: Array
    places: Array
    """This says where each row is among all those of the batch."""
    samples: Array
    """This says which sample of the batch each row is from."""


def real_places(count: int, real: Array | None) -> Array:
    """Return the places of those of a batch's rows that are not padding."""
    if real is None or count % real.size:
        return np.arange(count)
    return np.flatnonzero(np.repeat(real, count // real.size))


class RowPicker:
    """This chooses and weighs one kernel's rows, from batches that are `share` of the samples."""

    def __init__(self, kernel: Kernel, share: float, rng: np.random.Generator) -> None:
        self._kernel, self._rng = kernel, rng
        # Neighbouring patches say much the same, so some dozens of rows for each input are enough.
        self._wanted = math.ceil(share * np.clip(48 * kernel.layout.shape[1], 8192, 49152))
        self._peaks: dict[int, list[float]] = defaultdict(list)

    def pick(self, x: Any, real: Array | None) -> Picked:
        """`real` has the leading axes of the rows, and is false at padding."""
        chosen: list[Array] = []

        def choose(count: int) -> Array:
            places = real_places(count, real)
            drawn = self._rng.choice(len(places), min(self._wanted, len(places)), replace=False)
            places = places[np.sort(drawn)]
            chosen.extend([places, places * x.shape[0] // max(count, 1)])
            return places

        rows = self._kernel.rows(x, choose, real)
        return Picked(rows, *chosen)

    def scales(self, samples: Array, *arrays: Array) -> Array:
        """Return a factor for each row, which brings an extreme sample back to the others' size.

        Each array is (groups, rows, values). A sample goes by its largest value, so the few large
        rows that every sample has, such as an object's or a first token's, keep their weight.
        """
        scales = np.ones(samples.max(initial=0) + 1)
        for index, array in enumerate(arrays):
            peaks, sizes = np.zeros(len(scales)), np.abs(array).max(axis=(0, 2))
            np.maximum.at(peaks, samples, np.where(np.isfinite(sizes), sizes, np.inf))
            seen = self._peaks[index]
            seen += peaks[(peaks > 0) & np.isfinite(peaks)].tolist()
            limit = _FURTHEST * np.quantile(seen or [1.0], _USUAL_SHARE, method="lower")
            scales = np.minimum(scales, limit / np.maximum(peaks, limit))
        return scales[samples].astype(np.float32)
