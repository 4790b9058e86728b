"""A target owns all that Kerf knows about one runtime. This module loads no TensorFlow."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kerf.core.quantized import FLOAT_BITS
from kerf.core.workload import Arena, FastBlocks
from kerf.utils.arrays import Array

if TYPE_CHECKING:
    from kerf.nets.kernels import Kernel
    from kerf.targets.exporter import Exporter


class Target:
    """A subclass lies in its folder's `__init__.py`, so that flags are checked against it at once.

    Writing, loading and running the file need TensorFlow, and are in the folder's `exporter.py`.
    """

    @dataclass(frozen=True)
    class Options:
        """These are the flags that only this target reads."""

    name: str
    filename: str
    companions: tuple[str, ...] = ()
    """The run folder gets these files besides the model's own."""
    widths: tuple[int, ...] = (8, 4)
    """A weight is stored in one of these numbers of bits, so no other width pays."""
    channel_bytes = 8.0
    """An output channel takes this much for its bias and its scale."""
    entropy_coded = False
    """The file's size follows the weights' entropy."""
    codes_floats = False
    """It follows that of the scales and biases too."""
    zeros_pay = False
    """A quantized kernel with many zeros takes fewer bytes, wherever they lie."""
    codebooks_pay = False
    """A weight from a codebook takes only the bits of its code."""
    fast_blocks: FastBlocks | None = None
    integer_kernels = False
    """The runtime computes in integers, with 8-bit activations and a scale for each channel."""
    only_integers = False
    """Even a float model is written in integers. Such a file is written only if it is asked for."""
    generates = False
    """It is a language model with a cache, whose integer kernels all round each token's inputs.

    The model is rebuilt for it, and the original, which may be too large for it, is not exported.
    """
    activation_widths: tuple[int, ...] = (8, 16, FLOAT_BITS)
    arena: Arena | None = None
    """With this, the file has a figure for --max_ram."""
    timed = False
    """People run the file as it is, so its latency means something."""
    simulated = False
    """It runs on other hardware, and its compiler estimates the time."""
    untimed = "it is for download and has no runtime to time"
    """This says why --keep_latency is refused, if the file is neither timed nor simulated."""
    restores_model = False
    """The Keras model can be read back from the file."""
    advice = "Prune or quantize further."
    """This says what to try when the file has gained nothing."""

    def __init__(self, options: Any = None) -> None:
        self.options: Any = options or self.Options()

    @cached_property
    def exporter(self) -> "Exporter":
        return importlib.import_module(f"{type(self).__module__}.exporter").EXPORTER(self.options)

    @property
    def follows_values(self) -> bool:
        """Say whether a plan's size is known only once its weights are, and falls with zeros."""
        return self.entropy_coded or self.zeros_pay

    def kernel_bytes(self, kernel: "Kernel", bits: int, integers: Callable[[], Array]) -> float:
        """Estimate a kernel's bytes in the file. `integers` gives some or all of its values."""
        return kernel.size * bits / 8

    def has_one_scale(self, kernel: "Kernel") -> bool:
        """Tell whether the runtime wants one scale for this whole kernel."""
        return False

    def group_size(self, kernel: "Kernel", bits: int) -> int | None:
        """Return how many of a row's weights share a scale, if the runtime decides that."""
        return None

    @property
    def needs_deploy(self) -> bool:
        """Tell whether the whole run must be for this file, if it is to be written."""
        return self.only_integers or self.generates

    @property
    def needs_ranges(self) -> str | None:
        """Return the flag under which its kernels can't do without calibrated activations."""
        return None

    @property
    def required_by(self) -> str | None:
        """Return the target's own flag that can't do without its file, if one is given."""
        return None

    @property
    def chosen_by(self) -> str | None:
        """Return the flag and the value that chose another form than the default, if one did."""
        return None

    @property
    def asked_by(self) -> str | None:
        """Return any flag of its own that asks for its file."""
        return self.required_by or self.chosen_by

    @property
    def runtime(self) -> str:
        """Return what timings hold for, as it would follow --deploy."""
        return f"{self.name} --{self.chosen_by}" if self.chosen_by else self.name

    def check(self) -> None:
        """Raise `KerfError` if the target's own flags can't be followed."""

    def start(self) -> None:
        """Begin whatever is slow to load, since the file will be written later."""

    def publish(self, folder: Path) -> None:
        """Hand the file of a finished run folder on, where `required_by` asks for that."""

    def instructions(self, model_name: str, folder: Path) -> list[str]:
        """Return paragraphs that tell how to use the file in this run folder."""
        return []
