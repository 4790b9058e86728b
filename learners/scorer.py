"""A plan is scored by assigning weights, then one pass through a graph that was traced once."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from cachetools import LRUCache, cached

from kerf.core.devices import Devices
from kerf.evaluation.divergence import Comparison, batch_size
from kerf.evaluation.job import Job
from kerf.nets.kernels import Kernel, find_kernels
from kerf.nets.tree import Hook
from kerf.refit.calibration import Calibration, free_memory
from kerf.refit.corrections import Corrections
from kerf.refit.offsets import find_offset
from kerf.refit.padding import Padding
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array

_CACHE_BYTES = 256_000_000
"""A search stays near its best plan, so this holds most of the matrices that it asks for again."""


class Scorer:
    """This holds a copy of the model whose kernels can be swapped cheaply."""

    def __init__(
        self,
        job: Job,
        calibration: Calibration | Mapping[str, Statistics],
        devices: Devices,
        padding: Padding | None,
    ) -> None:
        """With the job's `padding`, scores allow for a refit in order. None is for no refit."""
        self._job, self._calibration = job, calibration
        self._devices, self._padding = devices, padding
        self.net = job.net.copy()
        self._kernels = {kernel.path: kernel for kernel in find_kernels(self.net)[0]}
        self.originals = {kernel.path: _viewed(kernel) for kernel in job.kernels}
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

    def shares(self, hooks: Iterable[tuple[Any, Hook]]) -> dict[str, float]:
        """Return each loaded kernel's part of the divergence, from a backward pass.

        A divergence is near a square of the summed changes, so the products of each change with
        its gradient add up to twice it. They include what errors add to, or take from, each other.
        """
        changes = [(self._kernels[k.path].variable, k.variable) for k in self._job.kernels]
        slopes = self.comparison(hooks).slopes(changes, partial(free_memory, self._job))
        return dict(zip(self.originals, (slopes / 2).tolist(), strict=True))

    def comparison(self, hooks: Iterable[tuple[Any, Hook]]) -> Comparison:
        """It scores whichever kernels are loaded. The hooks of the first call stay in its graph."""
        if self._comparison is None:
            job, samples, padding = self._job, self._job.score_samples, self._padding
            size = batch_size(job, samples)
            corrections = Corrections(job, self.net, padding, size) if padding else None
            self._comparison = Comparison(job, self.net, samples, hooks, self._devices, corrections)
        return self._comparison


def _viewed(kernel: Kernel) -> Array:
    """Return the matrix, in the variable's own memory where its layout allows."""
    weight = np.asarray(tf.cast(tf.convert_to_tensor(kernel.variable), tf.float32)).view()
    weight.flags.writeable = False
    return kernel.to_matrix(weight)
