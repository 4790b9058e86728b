"""--max_bytes and --max_ram are priced by estimates, which trial exports make exact."""

from functools import partial

import numpy as np

from kerf.core.budgets import Budgets, require_room
from kerf.evaluation.job import Job
from kerf.learners.channel_pruned import costs
from kerf.learners.channel_pruned.ram import Ram
from kerf.learners.sizes import FileSize, SizedPlan
from kerf.nets.channels.coupling import Coupling
from kerf.targets.deployment import Deployment, TrialExport
from kerf.utils.arrays import Array

_REFIT_ROOM = 1.02
"""Where a file's size follows its values, the refit and fine-tuning may add this much."""


class FileCosts:
    def __init__(
        self,
        job: Job,
        coupling: Coupling,
        deployment: Deployment,
        budgets: Budgets,
        ends: tuple[Array, Array],
    ) -> None:
        """`ends` are the counts of the widest plan and of the narrowest."""
        self._job, self._coupling, self._deployment = job, coupling, deployment
        self._budgets, self._size = budgets, FileSize(deployment.target, job.kernels, coupling)
        self._ram = Ram(job, coupling, deployment.target, False) if budgets.max_ram else None
        self._trials: dict[bytes, TrialExport] = {}
        widest, narrowest = map(self._tried, ends)
        when = "with every group of channels at its narrowest"
        require_room("max_bytes", budgets.max_bytes, narrowest.bytes, when)
        require_room("max_ram", budgets.max_ram, narrowest.ram, when)
        # The target may code or round the floats.
        span = float(self._size(SizedPlan(ends[0])) - self._size(SizedPlan(ends[1])))
        self._size.factor = (widest.bytes - narrowest.bytes) / max(span, 1e-12)
        self.correct(ends[0])

    def shares(self) -> list[costs.Share]:
        """Return the share of each budget that some counts use."""
        found: list[costs.Share] = []
        if self._ram and self._budgets.max_ram:
            found.append(partial(self._ram.share, most=self._budgets.max_ram))
        if most := self._budgets.max_bytes:
            found.append(lambda counts: self._size(SizedPlan(counts)) / most)
        return found

    def correct(self, counts: Array) -> bool:
        """Make the estimates exact for these counts, and say whether they are within budget."""
        trial = self._tried(counts)
        self._size.correct(SizedPlan(counts), trial.bytes)
        if self._ram:
            self._ram.fixed += trial.ram - float(self._ram(counts))
        return all(share(counts) <= 1 + 1e-12 for share in self.shares())

    def _tried(self, counts: Array) -> TrialExport:
        """Which channels stay doesn't change the file's size, so no ranking is needed."""
        if (key := counts.tobytes()) not in self._trials:
            keep = np.ones(self._coupling.size, bool)
            for group, count in zip(self._coupling.groups, counts, strict=True):
                keep[group.channels[max(int(count), 1) :]] = False
            trial = self._deployment.trial(self._coupling.cut(self._job.net, keep))
            room = _REFIT_ROOM if self._deployment.target.follows_values else 1
            self._trials[key] = trial._replace(bytes=round(room * trial.bytes))
        return self._trials[key]
