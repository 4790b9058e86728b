"""model.tflite is for TFLite Micro, and micro/ has the same as C source."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kerf.core.errors import KerfError
from kerf.core.workload import Arena
from kerf.targets.base import Target
from kerf.targets.litert.converter import CONVERTER
from kerf.utils.arrays import Array

SOURCES = "micro"
_UNPACKED = ("convolution", "depthwise", "dense")
"""These kinds of kernel can be int4 in the file."""


class Microcontroller(Target):
    """Such a runtime takes one sample of integers at a time, in an arena of a fixed size."""

    @dataclass(frozen=True)
    class Options(Target.Options):
        activation_bits: int | None = None
        max_bytes: int | None = None
        max_ram: int | None = None
        include_samples: bool = False

    filename = "model.tflite"
    companions: tuple[str, ...] = (SOURCES,)
    activation_widths = (8, 16)
    integer_kernels = only_integers = True
    package: tuple[str, str]
    """This is the module that the extra of the target's name installs, and its product's name."""

    @property
    def activation_bytes(self) -> int:
        return 2 if self.options.activation_bits == 16 else 1

    @property
    def needs_ranges(self) -> str:
        return f"deploy {self.name}"

    def has_one_scale(self, kernel: Any) -> bool:
        """A scale for each output takes RAM, and older runtimes misread it in a dense layer."""
        return kernel.kind in ("dense", "recurrent", "embedding")

    def check(self) -> None:
        module, product = self.package
        if not importlib.util.find_spec(module):
            raise KerfError(
                f"--deploy {self.name} needs {product}. Install it with: "
                f'pip install ".[{self.name}]".'
            )

    def start(self) -> None:
        CONVERTER.start()

    def instructions(self, model_name: str, folder: Path) -> list[str]:
        return [f"{folder / SOURCES} has the model as C source, its op resolver and a test vector."]


class Micro(Microcontroller):
    name, package = "micro", ("tflite_micro", "TFLite Micro's interpreter")
    channel_bytes = 12.0  # The bias has a scale of its own.
    untimed = "this machine's time says little of a board's. Give channel-pruned --keep_flops"
    least_slice = 2304
    """An int4 kernel is unpacked in slices of at least this many bytes, as each takes flash."""

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        self.widths = (8, 4) if self.activation_bytes == 1 else (8,)
        # A convolution keeps a multiplier and a shift for each channel.
        self.arena = Arena(
            self.activation_bytes, channel_bytes=8, unpacked=self.least_slice, slice_bytes=270
        )

    def kernel_bytes(self, kernel: Any, bits: int, integers: Callable[[], Array]) -> float:
        return kernel.size * (bits if kernel.kind in _UNPACKED else 8) / 8
