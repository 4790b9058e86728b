"""A plan's file size is estimated here, for every learner. A trial export makes that exact."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kerf.core.patterns import Unstructured, zeros_for
from kerf.core.quantized import FLOAT_BITS
from kerf.learners.channel_pruned.costs import kernel_shares
from kerf.learners.quantization.grids import nearest_grid
from kerf.nets.channels.coupling import Coupling
from kerf.nets.kernels import Kernel
from kerf.targets.base import Target
from kerf.utils.arrays import Array

_SAMPLED_OUTPUTS = 32
"""Columns have much the same entropy, so this many stand for a kernel."""


class SizedPlan(NamedTuple):
    """This holds one or more plans. The last axis runs over the groups, or over the kernels."""

    counts: Any = None
    sparsity: Any = 0
    bits: Any = 0
    """These two are indices into their levels."""
    ranks: Any = None
    factored: Any = 1.0
    """This share of each kernel's weights is left in its factors."""


class FileSize:
    def __init__(
        self,
        target: Target,
        kernels: Sequence[Kernel],
        coupling: Coupling | None = None,
        sparsities: Sequence[float] = (0.0,),
        widths: Sequence[int] = (FLOAT_BITS,),
        integers: Callable[[Kernel, float, int], Array] | None = None,
    ) -> None:
        """`integers` gives a kernel's values at a sparsity and a width, in place of a guess."""
        self._target, self._rows = target, np.arange(len(kernels))
        self._left = kernel_shares(coupling, kernels) if coupling else lambda _: (1.0, 1.0)
        self._outputs = np.array([k.layout.shape[0] * k.layout.shape[2] for k in kernels])

        def size(kernel: Kernel, sparsity: float, bits: int) -> float:
            values = partial(integers or self._guessed, kernel, sparsity, bits)
            return (
                4 * kernel.size if bits == FLOAT_BITS else target.kernel_bytes(kernel, bits, values)
            )

        each = [[[size(k, x, bits) for bits in widths] for x in sparsities] for k in kernels]
        # Zeros are no dearer than other values, whatever a narrow grid's entropy says.
        sizes = np.minimum.accumulate(np.array(each, float), axis=1)
        self.table = np.maximum.accumulate(sizes[..., ::-1], axis=2)[..., ::-1]
        """This has each kernel's bytes, by sparsity and width."""
        self.factor, self.fixed = 1.0, 0.0

    def _guessed(self, kernel: Kernel, sparsity: float, bits: int) -> Array:
        matrix = kernel.matrix()[..., :: max(kernel.layout.shape[2] // _SAMPLED_OUTPUTS, 1)]
        scores = np.square(matrix) / (np.square(matrix).mean(axis=1, keepdims=True) + 1e-30)
        matrix = matrix * Unstructured().keep(scores, zeros_for(sparsity, matrix.size)).numpy()
        return nearest_grid(
            matrix, bits, 0 if self._target.has_one_scale(kernel) else None
        ).integers

    def __call__(self, plan: SizedPlan) -> Array:
        weights, outputs = self._left(plan.counts)
        kernels = weights * plan.factored * self.table[self._rows, plan.sparsity, plan.bits]
        channels = outputs * self._outputs * self._target.channel_bytes
        return self.factor * (kernels + channels).sum(axis=-1) + self.fixed

    def correct(self, plan: SizedPlan, size: float) -> None:
        """Take the difference from a trial's size for the rest of the file."""
        self.fixed += size - float(self(plan))

    def are_left(self, counts: Array) -> Array:
        """Tell for each kernel whether it is outside the branches that are dropped."""
        return np.broadcast_to(self._left(counts)[0], self._rows.shape) > 1e-9

    def coded_shares(self, plan: SizedPlan) -> Array:
        """Return each kernel's bytes a weight, as a share of those when it is dense and widest."""
        return self.table[self._rows, plan.sparsity, plan.bits] / self.table[:, 0, 0]
