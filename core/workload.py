"""How a learner learns what its plans cost in time and bytes, without knowing any exporter."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from kerf.core.quantized import FLOAT_BITS, Quantized


class Workload(NamedTuple):
    """A kernel's work on one sample, as a plain convolution. A dense layer has one tap."""

    depthwise: bool
    positions: int
    taps: int
    inputs: int
    outputs: int
    bits: int = FLOAT_BITS
    """Of the weights. Below 32, the activations have 8."""


class Cost(Protocol):
    """Sizes of files, and timings in the runtime that --deploy names."""

    def file_bytes(self, file: str, net: Any, quantized: Quantized) -> int:
        """The size of this net, written in the format of this name."""

    def milliseconds(self, workloads: Sequence[Workload]) -> list[float]: ...

    def original_milliseconds(self) -> float:
        """The whole original model."""

    def measured_share(self, net: Any, quantized: Quantized | None = None) -> float | None:
        """The exported net's time over the original's, or None for another machine's timings."""
