"""These estimate what a joint plan costs in bytes and in time. Trial exports correct them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kerf.core.patterns import Unstructured, zeros_for
from kerf.core.quantized import FLOAT_BITS
from kerf.evaluation.job import Job
from kerf.learners.channel_pruned import costs
from kerf.learners.joint.blocks import BlockSpeeds
from kerf.learners.quantization.grids import nearest_grid
from kerf.nets.channels.coupling import Coupling
from kerf.nets.kernels import Kernel
from kerf.targets.base import Target
from kerf.targets.deployment import Deployment
from kerf.utils.arrays import Array

_SAMPLED_OUTPUTS = 32
"""Columns have much the same entropy, so this many stand for a kernel."""


@dataclass(frozen=True)
class JointPlan:
    """This holds one or more plans. The last axis runs over the groups, or over the kernels."""

    counts: Array
    sparsity: Array
    bits: Array
    """These two are indices into their levels."""
    ranks: Array | None = None
    factored: Array | float = 1.0
    """This share of each kernel's weights is left in its factors."""


class Bytes:
    def __init__(
        self,
        target: Target,
        coupling: Coupling | None,
        kernels: Sequence[Kernel],
        sparsities: Sequence[float],
        widths: Sequence[int],
        blocks: BlockSpeeds | None,
    ) -> None:
        self._target, self._rows = target, np.arange(len(kernels))
        self._left = costs.kernel_shares(coupling, kernels) if coupling else lambda _: (1.0, 1.0)
        self._outputs = np.array([k.layout.shape[0] * k.layout.shape[2] for k in kernels])
        self._table = np.array([self._sizes(kernel, sparsities, widths) for kernel in kernels])
        if blocks and target.fast_blocks:
            for row in blocks.rows:  # The sparse kernel has 8 bits, whatever the grid.
                each = target.fast_blocks.size(kernels[row].size, 1 - np.array(sparsities[1:]))
                dense = kernels[row].size * np.array(widths) / 8
                self._table[row, 1:] -= np.maximum(dense - each[:, None], 0)
        self.fixed = 0.0
        """This is the rest of the file."""

    def _sizes(self, kernel: Kernel, sparsities: Sequence[float], widths: Sequence[int]) -> Array:
        matrix = kernel.matrix()[..., :: max(kernel.layout.shape[2] // _SAMPLED_OUTPUTS, 1)]
        scores = np.square(matrix) / (np.square(matrix).mean(axis=1, keepdims=True) + 1e-30)

        def size(sparsity: float, bits: int) -> float:
            pruned = matrix * Unstructured().keep(scores, zeros_for(sparsity, matrix.size)).numpy()
            run = 0 if self._target.has_one_scale(kernel) else None
            return self._target.kernel_bytes(
                kernel, bits, lambda: nearest_grid(pruned, bits, run).integers
            )

        each = np.array([[size(sparsity, bits) for bits in widths] for sparsity in sparsities])
        # Zeros are no dearer than other values, whatever a narrow grid's entropy says.
        return np.maximum.accumulate(np.minimum.accumulate(each, axis=0)[:, ::-1], axis=1)[:, ::-1]

    def are_left(self, counts: Array) -> Array:
        """Tell for each kernel whether it is outside the branches that are dropped."""
        return np.broadcast_to(self._left(counts)[0], self._rows.shape) > 1e-9

    def coded_shares(self, joint: JointPlan) -> Array:
        """Return each kernel's bytes a weight, as a share of those when it is dense and widest."""
        return self._table[self._rows, joint.sparsity, joint.bits] / self._table[:, 0, 0]

    def __call__(self, joint: JointPlan) -> Array:
        weights, outputs = self._left(joint.counts)
        kernels = weights * joint.factored * self._table[self._rows, joint.sparsity, joint.bits]
        channels = outputs * self._outputs * self._target.channel_bytes
        return (kernels + channels).sum(axis=-1) + self.fixed


class Time:
    """This gives a plan's time as a share of the original's."""

    def __init__(
        self,
        job: Job,
        coupling: Coupling,
        deployment: Deployment,
        kernels: Sequence[Kernel],
        widths: Sequence[int],
        integer: bool,
        blocks: BlockSpeeds | None = None,
        fetched: Bytes | None = None,
    ) -> None:
        """With `fetched`, a kernel may wait for its coded weights to come from flash."""
        self._blocks, self._fetched = blocks, fetched
        self._original = original = costs.Timings(job, coupling, deployment, FLOAT_BITS)
        self._timings = [
            costs.Timings(job, coupling, deployment, bits) if integer else original
            for bits in dict.fromkeys((widths[0], widths[-1]))
        ]
        places = {kernel.path: index for index, kernel in enumerate(kernels)}
        self._places = np.array([places.get(kernel.path, -1) for kernel in original.kernels])
        self.factor = 1.0

    def __call__(self, joint: JointPlan) -> Array:
        # Fewer bits may take longer, and a space's cost must never rise. So a kernel is priced at
        # the slowest width that it could have, and only those that are worth it are offered.
        times = [timings.each(joint.counts) for timings in self._timings]
        if self._fetched:  # The widest form's wait shrinks with its bytes, down to the arithmetic.
            times[0] = times[0] * self._fetched.coded_shares(joint)[..., self._places]
        slowest = np.max(times, axis=0)
        if self._blocks:
            slowest = slowest * self._blocks.shares(joint.sparsity)[..., self._places]
        each = np.where(self._places < 0, self._original.each(joint.counts), slowest)
        return self.factor * self._original.share(joint.counts, each)
