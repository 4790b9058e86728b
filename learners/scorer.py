"""A plan is scored by assigning weights, then one pass through a graph that was traced once."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from cachetools import LRUCache, cached

from kerf.core.devices import Devices
from kerf.core.space import Score
from kerf.evaluation.divergence import Comparison
from kerf.evaluation.job import Job
from kerf.nets.kernels import find_kernels
from kerf.nets.tree import Hook
from kerf.refit.calibration import Calibration
from kerf.refit.offsets import find_offset
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array

_CACHE_BYTES = 512_000_000
"""A search stays near its best plan, so this holds most of the matrices that it asks for again."""


class Scorer:
    """This holds a copy of the model whose kernels can be swapped cheaply."""

    def __init__(
        self,
        job: Job,
        calibration: Calibration | Mapping[str, Statistics],
        devices: Devices,
        centred: bool = False,
    ) -> None:
        self._job, self._calibration = job, calibration
        self._devices, self._centred = devices, centred
        self.net = job.net.copy()
        self._kernels = {kernel.path: kernel for kernel in find_kernels(self.net)[0]}
        self.originals = {kernel.path: kernel.matrix() for kernel in job.kernels}
        self._energies = {path: calibration[path].energy(x) for path, x in self.originals.items()}
        offsets = {path: find_offset(self.net, kernel) for path, kernel in self._kernels.items()}
        self._offsets = {p: (o, o.variable.numpy()) for p, o in offsets.items() if o is not None}
        self.store: LRUCache[Hashable, Array] = LRUCache(_CACHE_BYTES, lambda x: x.nbytes)
        self.cached = cached(self.store, key=lambda key, _: key)(lambda _, compute: compute())
        self._loaded: dict[str, Hashable] = {}
        self._comparison: Comparison | None = None

    def load(self, path: str, key: Hashable, compute: Callable[[], Array]) -> None:
        """Give a kernel the matrix that `key` stands for, with its output's variance restored."""
        if self._loaded.get(path) != key:
            rescaled, energy = self._calibration[path].rescaled, self._energies[path]
            self.assign(path, self.cached((path, key), lambda: rescaled(compute(), energy)))
            self._loaded[path] = key

    def assign(self, path: str, matrix: Array) -> None:
        """Give a kernel exactly this matrix, and keep its output's mean."""
        self._loaded.pop(path, None)
        kernel = self._kernels[path]
        # Keras's own `assign` takes twice as long.
        kernel.variable.value.assign(kernel.from_matrix(matrix), read_value=False)
        if path in self._offsets:
            offset, start = self._offsets[path]
            lost = self._calibration[path].mean[:, None, :] @ (self.originals[path] - matrix)
            offset.variable.value.assign(offset.shifted(start, lost), read_value=False)

    def divergence(self, hooks: Iterable[tuple[Any, Hook]] = (), limit: float = math.inf) -> Score:
        """Score the kernels now loaded. The hooks of the first call stay in the graph."""
        if self._comparison is None:
            given = (self._job, self.net, self._job.score_samples, hooks)
            self._comparison = Comparison(*given, self._devices, self._centred)
        return self._comparison.score(limit)
