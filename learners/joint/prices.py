"""What a joint plan costs in bytes and in time. Trial exports correct these estimates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kerf.core.quantized import FLOAT_BITS, entropy_bits
from kerf.core.workload import Cost
from kerf.evaluation.subject import Job
from kerf.learners.channel_pruned import costs
from kerf.learners.quantization.grids import nearest_grid
from kerf.nets.channels.coupling import Coupling
from kerf.nets.kernels import Kernel
from kerf.refit.patterns import Unstructured, zeros_for
from kerf.utils.arrays import Array

_CHANNEL_BYTES = {"litert": 12.0, "serving": 8.0, "packed": 3.3}
"""An output channel's bias and steps."""
_SAMPLED_OUTPUTS = 32


@dataclass(frozen=True)
class Joint:
    """One or more plans. The last axis runs over the groups, or over the kernels."""

    counts: Array
    sparsity: Array
    bits: Array
    """These two are indices into their levels."""


class Bytes:
    def __init__(
        self,
        job: Job,
        coupling: Coupling | None,
        kernels: Sequence[Kernel],
        sparsities: Sequence[float],
        widths: Sequence[int],
    ) -> None:
        self._file, self._rows = str(job.settings.deploy), np.arange(len(kernels))
        self._left = costs.kernel_shares(coupling, kernels) if coupling else lambda _: (1.0, 1.0)
        self._outputs = np.array([k.layout.shape[0] * k.layout.shape[2] for k in kernels])
        self._table = np.array(
            [k.size / 8 * self._bits_each(k, sparsities, widths) for k in kernels]
        )
        self.fixed = 0.0
        """The rest of the file."""

    def _bits_each(
        self, kernel: Kernel, sparsities: Sequence[float], widths: Sequence[int]
    ) -> Array:
        """(sparsities, widths)"""
        if self._file != "packed":
            narrow = self._file == "serving" or kernel.kind != "transposed"
            return np.array([[bits if narrow else max(bits, 8) for bits in widths]], float)
        matrix = kernel.matrix()
        matrix = matrix[..., :: max(matrix.shape[2] // _SAMPLED_OUTPUTS, 1)]
        scores = np.square(matrix) / (np.square(matrix).mean(axis=1, keepdims=True) + 1e-30)
        table = []
        for sparsity in sparsities:
            pruned = matrix * Unstructured().keep(scores, zeros_for(sparsity, matrix.size))
            table.append([entropy_bits(nearest_grid(pruned, bits).integers) for bits in widths])
        each = np.array(table) / matrix.size + 8 * 2.0 ** np.array(widths) / kernel.size
        # Zeros are no dearer than other values, whatever a narrow grid's entropy says.
        return np.maximum.accumulate(np.minimum.accumulate(each, axis=0)[:, ::-1], axis=1)[:, ::-1]

    def __call__(self, joint: Joint) -> Array:
        weights, outputs = self._left(joint.counts)
        kernels = weights * self._table[self._rows, joint.sparsity, joint.bits]
        channels = outputs * self._outputs * _CHANNEL_BYTES[self._file]
        return (kernels + channels).sum(axis=-1) + self.fixed


class Time:
    """As a share of the original's."""

    def __init__(
        self,
        job: Job,
        coupling: Coupling,
        cost: Cost,
        kernels: Sequence[Kernel],
        widths: Sequence[int],
    ) -> None:
        # Only LiteRT computes with integers.
        integer = job.settings.deploy == "litert" and job.settings.activation_bits == 8
        self._original = original = costs.Timings(job, coupling, cost, FLOAT_BITS)
        self._timings = [
            costs.Timings(job, coupling, cost, bits) if integer else original for bits in widths
        ]
        places = {kernel.path: index for index, kernel in enumerate(kernels)}
        self._places = np.array([places.get(kernel.path, -1) for kernel in original.kernels])
        self.factor = 1.0

    def __call__(self, joint: Joint) -> Array:
        # Fewer bits may take longer, and a space's cost must never rise. So a kernel is priced at
        # the slowest width that it could have, and `Auto` offers only those that are worth it.
        slowest = np.max([timings.each(joint.counts) for timings in self._timings], axis=0)
        each = np.where(self._places < 0, self._original.each(joint.counts), slowest)
        return self.factor * self._original.share(joint.counts, each)
