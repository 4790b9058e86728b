"""What every format supplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from kerf.core.quantized import Quantized
from kerf.evaluation.task import Predict
from kerf.nets.net import Net
from kerf.utils.arrays import Array


@dataclass(frozen=True)
class ExportNotes:
    """What the report should say of a file."""

    notes: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    rounds_activations: bool = False
    int8_variant: bytes | None = None
    """The same file with its 4-bit kernels stored at 8, to time it against."""


class Exporter(ABC):
    filename: str
    """The file or folder that it writes, within the run folder."""
    timed = False
    """Whether its runtime is one that people deploy, so that its latency means something."""

    @abstractmethod
    def write(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        """`net` holds every weight as floats, the quantized ones too."""

    @abstractmethod
    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        """Load the file with its stock runtime. `net` gives only names and custom classes."""

    def runner(
        self, net: Net, path: Path, threads: int, inputs: Sequence[Array]
    ) -> Callable[[], object]:
        """What to time: one pass of the file over these inputs."""
        return partial(self.load(net, path, threads), inputs)
