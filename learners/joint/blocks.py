"""Zeros in blocks make a dense layer faster in some runtimes. Timings say where they do."""

from collections.abc import Sequence

import numpy as np

from kerf.core.workload import Workload
from kerf.evaluation.job import Job
from kerf.learners.channel_pruned.costs import workload
from kerf.nets.kernels import Kernel
from kerf.targets.deployment import Deployment
from kerf.utils.arrays import Array

SPARSITIES = (0.0, 0.75, 0.8, 0.85, 0.9, 0.93, 0.95)
"""Below these a runtime keeps its dense kernel, and beyond them the time hardly falls."""
_SLOWEST = 0.7
"""At its sparsest a layer must take less than this share of its time, or noise may be the gain."""
_FEWEST_BLOCKS = 8
"""With fewer in a row of the kernel, these sparsities would leave most outputs no input at all."""


class BlockSpeeds:
    """This has the time of each kernel at each of `SPARSITIES`, as a share of its dense time."""

    def __init__(self, table: Array) -> None:
        self.table = table
        self.rows: list[int] = np.flatnonzero(table[:, -1] < 1).tolist()
        """These kernels gain."""

    def levels(self, row: int) -> list[int]:
        """Return the places in `SPARSITIES` at which a kernel is dense, or faster than that."""
        return [0, *np.flatnonzero(self.table[row] < 1).tolist()]

    def shares(self, sparsity: Array) -> Array:
        return self.table[np.arange(len(self.table)), sparsity]


def time_blocks(job: Job, kernels: Sequence[Kernel], deployment: Deployment) -> Array:
    """Return the table of `BlockSpeeds`. It is 1 wherever blocks gain nothing."""
    table = np.ones((len(kernels), len(SPARSITIES)))
    for row, kernel in enumerate(kernels):
        loads = _workloads(job, kernel, deployment)
        if loads and deployment.can_time(loads):
            dense, *sparse = deployment.milliseconds(loads)
            if min(sparse) < _SLOWEST * dense:  # Noise only ever adds time.
                table[row] = np.minimum.accumulate([dense, *sparse]) / dense
    return table


def _workloads(job: Job, kernel: Kernel, deployment: Deployment) -> list[Workload]:
    blocks, (groups, inputs, _) = deployment.target.fast_blocks, kernel.layout.shape
    is_dense = kernel.kind == "dense" and groups == 1 and job.profile.positions.get(kernel.path)
    if not (blocks and is_dense and _FEWEST_BLOCKS * blocks.inputs <= inputs <= blocks.most_inputs):
        return []
    load = workload(job, kernel)[0]._replace(bits=8)
    return [load._replace(block_density=round(1 - sparsity, 4)) for sparsity in SPARSITIES]
