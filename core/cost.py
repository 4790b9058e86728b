"""How a learner learns what its plans cost in time, without knowing any exporter."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol


class Workload(NamedTuple):
    """A kernel's work on one sample, as a plain convolution. A dense layer has one tap."""

    depthwise: bool
    positions: int
    taps: int
    inputs: int
    outputs: int


class Cost(Protocol):
    """Timings in the runtime that --deploy names."""

    def milliseconds(self, workloads: Sequence[Workload]) -> list[float]: ...

    def original_milliseconds(self) -> float:
        """The whole original model."""

    def measured_share(self, net: Any) -> float | None:
        """The exported net's time over the original's, or None for another machine's timings."""
