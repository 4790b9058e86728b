"""A joint plan's time is estimated here. Trial exports correct it."""

from collections.abc import Sequence

import numpy as np

from kerf.core.quantized import FLOAT_BITS
from kerf.evaluation.job import Job
from kerf.learners.channel_pruned import costs
from kerf.learners.joint.blocks import BlockSpeeds
from kerf.learners.sizes import FileSize, SizedPlan
from kerf.nets.channels.coupling import Coupling
from kerf.nets.kernels import Kernel
from kerf.targets.deployment import Deployment
from kerf.utils.arrays import Array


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
        fetched: FileSize | None = None,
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

    def __call__(self, joint: SizedPlan) -> Array:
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
