"""Scores plans: a weight assignment, then one pass through a graph that was traced once."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from kerf.core.space import Score
from kerf.evaluation.divergence import Comparison
from kerf.evaluation.subject import Job
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.nets.tree import Hook
from kerf.refit.offsets import find_offset
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array
from kerf.utils.cache import ArrayCache


class Scorer:
    """Holds a copy of the model whose kernels can be swapped cheaply."""

    def __init__(self, job: Job, statistics: dict[str, Statistics], centred: bool = False) -> None:
        self._job, self._centred = job, centred
        self._statistics = statistics
        self.net = job.net.copy()
        self.kernels = {kernel.path: kernel for kernel in find_kernels(self.net)[0]}
        self.originals = {kernel.path: kernel.matrix() for kernel in job.kernels}
        offsets = {path: find_offset(self.net, kernel) for path, kernel in self.kernels.items()}
        self._offsets = {p: (o, o.variable.numpy()) for p, o in offsets.items() if o is not None}
        self.cache = ArrayCache()
        self._loaded: dict[str, Hashable] = {}
        self._energies: dict[str, Array] = {}
        self._comparison: Comparison | None = None

    def load(self, path: str, key: Hashable, compute: Callable[[], Array]) -> None:
        """Give a kernel the matrix that `key` stands for, with its output's variance restored."""
        if self._loaded.get(path) == key:
            return
        self.assign(path, self.cache.get((path, key), lambda: self._restored(path, compute())))
        self._loaded[path] = key

    def assign(self, path: str, matrix: Array) -> None:
        """Give a kernel exactly this matrix, and keep its output's mean."""
        self._loaded.pop(path, None)
        kernel = self.kernels[path]
        _put(kernel.variable, kernel.from_matrix(matrix))
        if path in self._offsets:
            offset, start = self._offsets[path]
            lost = self._statistics[path].mean[:, None, :] @ (self.originals[path] - matrix)
            _put(offset.variable, offset.shifted(start, lost))

    def _restored(self, path: str, matrix: Array) -> Array:
        """Least squares shrinks each output's variance, and the loss compounds layer by layer."""
        statistics = self._statistics[path]
        if not statistics.is_full:
            return matrix
        if path not in self._energies:
            self._energies[path] = statistics.energy(self.originals[path]) + 1e-20
        ratio = self._energies[path] / (statistics.energy(matrix) + 1e-20)
        return matrix * np.clip(ratio, 1, 4)[:, None, :] ** 0.5

    def divergence(self, hooks: Iterable[tuple[Any, Hook]] = (), limit: float = math.inf) -> Score:
        """The score of the kernels now loaded. The hooks of the first call stay in the graph."""
        if self._comparison is None:
            given = (self._job, self.net, self._job.score_samples, hooks)
            self._comparison = Comparison(*given, everywhere=True, centred=self._centred)
        return self._comparison.score(limit)


def _put(variable: Any, values: Array) -> None:
    """Keras's own `assign` takes twice as long."""
    variable.value.assign(values, read_value=False)


def closest(job: Job, nets: list[Net]) -> Net:
    """The one of these nets whose outputs on validation samples are nearest the original's."""
    values = [Comparison(job, net, job.score_samples)() for net in nets]
    return nets[int(np.argmin(np.nan_to_num(values, nan=np.inf)))]
