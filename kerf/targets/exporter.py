"""An exporter writes a target's file, loads it again and runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kerf.core.quantized import Quantized
from kerf.core.report import FileReport, LayerDamage
from kerf.core.workload import Workload
from kerf.evaluation.job import Job
from kerf.evaluation.task import Predict
from kerf.nets.decoding import joined
from kerf.nets.net import Net
from kerf.utils.arrays import Array
from kerf.utils.console import Console


@dataclass(frozen=True)
class ExportNotes:
    """This is what the report should say of a file."""

    notes: list[str] = field(default_factory=list)
    figures: FileReport = field(default_factory=lambda: FileReport())
    rounds_activations: bool = False
    integers_demanded: bool = False
    """The target or a flag rules out float activations, so a value output has a step's error."""
    float_variant: bytes | None = None
    """This is the file before it got its integers. It has the original's size and speed."""
    int8_variant: bytes | None = None
    """The file is timed against this one, which has its 4-bit kernels stored at 8 bits."""
    budgeted_bytes: int | None = None
    """A plan is priced at this for --max_bytes, if that is not the file's own size."""
    least_ram: int | None = None
    """It could run in this little RAM, at some cost in bytes or time."""


class Exporter(ABC):
    def __init__(self, options: Any) -> None:
        self.options = options

    def check_model(self, model: Any) -> None:  # noqa: B027
        """Raise `KerfError` if this kind of model can't be deployed here."""

    def opened(self, net: Net, inputs: Sequence[Array]) -> Net | None:
        """Return the model in the layers that the file is made from, if it needs its own."""
        return None

    def adopted(self, net: Net, inputs: Sequence[Array], console: Console) -> Net:
        """Return the original with all else that its file needs, or raise `KerfError`."""
        return net

    @abstractmethod
    def write(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        """Write the file. `net` holds every weight as floats, the quantized ones too."""

    def add_decoder(
        self, net: Net, path: Path, quantized: Quantized, written: ExportNotes
    ) -> ExportNotes:
        """Give the file that `write` has made the net's decoder, with nothing in it rounded."""
        return self.write(joined(net), path, quantized)

    @abstractmethod
    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        """Load the file with its stock runtime. `net` gives only names and custom classes."""

    def check_spare(self, net: Net, path: Path, inputs: Sequence[Array]) -> None:  # noqa: B027
        """Raise `ExportError` if a part of the file that `load` doesn't run answers wrongly."""

    def runner(
        self, net: Net, path: Path, threads: int, inputs: Sequence[Array]
    ) -> Callable[[], object]:
        """Return one pass of the file over these inputs. A target that is `timed` supplies this."""
        raise NotImplementedError

    def workload_runner(self, load: Workload, batch: int, threads: int) -> Callable[[], object]:
        """Return one kernel's work in the runtime. A target that is `timed` supplies this."""
        raise NotImplementedError

    def simulate(self, loads: Sequence[Workload]) -> list[float]:
        """Return each kernel's milliseconds. A target that is `simulated` supplies this."""
        raise NotImplementedError

    def examine(self, job: Job, net: Net, path: Path, loaded: Predict) -> FileReport:
        """Try the file further while the machine is quiet. It may raise `MismatchError`."""
        return {}

    def load_any(self, net: Net, path: Path) -> Predict:
        """Load a file that another converter may have written."""
        return self.load(net, path)

    def damage(self, job: Job, path: Path, samples: int) -> list[LayerDamage]:
        """Return what the file has lost in each layer of the original, if it can be looked into."""
        return []

    def restore(self, path: Path, objects: Mapping[str, Any], allow_code: bool) -> Any:
        """Return the file's Keras model, or None if the target can't read one from this file."""
        return None
