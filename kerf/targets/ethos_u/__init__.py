"""model_vela.tflite is model.tflite as Arm's Vela compiles it for an Ethos-U NPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kerf.core.workload import Arena
from kerf.targets.micro import SOURCES, Microcontroller
from kerf.utils.arrays import Array

COMPILED = "model_vela.tflite"
ACCELERATORS = (
    *(f"ethos-u55-{macs}" for macs in (32, 64, 128, 256)),
    *(f"ethos-u65-{macs}" for macs in (256, 512)),
    *(f"ethos-u85-{macs}" for macs in (128, 256, 512, 1024, 2048)),
)
USUAL = "ethos-u55-128"
_CODED = 8192
"""This many weights stand for a kernel, and take the coder a few milliseconds."""


class EthosU(Microcontroller):
    @dataclass(frozen=True)
    class Options(Microcontroller.Options):
        accelerator: str | None = None

    name, package = "ethos-u", ("ethosu", "Arm's Vela compiler")
    companions = (SOURCES, COMPILED)
    widths = (8, 7, 6, 5, 4, 3, 2)
    channel_bytes = 10.0  # These hold the bias, the multiplier and the shift.
    entropy_coded = codebooks_pay = simulated = True

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        self.arena = Arena(self.activation_bytes, channel_multiple=16)

    @property
    def chosen_by(self) -> str | None:
        return self.options.accelerator and f"accelerator {self.options.accelerator}"

    def kernel_bytes(self, kernel: Any, bits: int, integers: Callable[[], Array]) -> float:
        """Vela's own coder has a palette for a few distinct values, and runs for zeros."""
        from ethosu import mlw_codec

        values = integers().ravel()
        values = values[:: -(-values.size // _CODED)]
        return len(mlw_codec.encode(values.astype(int).tolist())) * kernel.size / values.size
