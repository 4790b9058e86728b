"""An NPU's time is its compiler's estimate, which is the same on any machine."""

from collections.abc import Sequence
from functools import cached_property

from kerf.core.quantized import Quantized
from kerf.core.workload import Workload
from kerf.nets.net import Net
from kerf.targets.deployment import Deployment


class SimulatedDeployment(Deployment):
    """The original's time is that of its 8-bit form, since the NPU runs no floats."""

    @property
    def is_local(self) -> bool:
        return True

    @cached_property
    def _simulated(self) -> dict[Workload, float]:
        return {}

    def milliseconds(self, workloads: Sequence[Workload]) -> list[float]:
        loads = [load._replace(bits=min(load.bits, 8)) for load in workloads]
        known = self._simulated
        if missing := [load for load in dict.fromkeys(loads) if load not in known]:
            with self.execution.console.timed("time"):
                known |= zip(missing, self.target.exporter.simulate(missing), strict=True)
        return [known[load] for load in loads]

    @cached_property
    def _original_milliseconds(self) -> float:
        return self.trial(self._job.net).milliseconds

    def original_milliseconds(self) -> float:
        return self._original_milliseconds

    def measured_share(self, net: Net, quantized: Quantized | None = None) -> float:
        with self.execution.console.timed("time"):
            share = self.trial(net, quantized).milliseconds / self.original_milliseconds()
        self.execution.console.say(f"The compiled plan takes {share:.2f} of the original's cycles.")
        return share
