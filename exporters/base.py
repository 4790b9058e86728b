"""What every format supplies."""

from abc import ABC, abstractmethod
from pathlib import Path

from kerf.core.task import Predict
from kerf.nets.net import Net


class Exporter(ABC):
    filename: str
    """The file or folder that it writes, within the run folder."""
    timed = False
    """Whether its runtime is one that people deploy, so that its latency means something."""

    @abstractmethod
    def write(self, net: Net, path: Path) -> list[str]:
        """Write the model, and return any notes for the report."""

    @abstractmethod
    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        """Load the file with its stock runtime. `net` gives only names and custom classes."""
