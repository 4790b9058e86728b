"""serving/1/ is a SavedModel for TF-Serving."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kerf.core.quantized import FLOAT_BITS
from kerf.targets.base import Target
from kerf.targets.litert import LiteRT
from kerf.targets.serving import publishing
from kerf.targets.serving.layouts import best_layout
from kerf.utils.arrays import Array

NO_SIGNATURES = "none"
_ADVICE = {
    "portable": "For fewer bytes, prune or quantize further. For less time, remove channels with "
    "channel-pruned, or quantize with --serving_runtime x86 or litert.",
    "low-memory": "This form saves memory at the cost of time. --serving_runtime portable is as "
    "small on disk, and never slower.",
    "x86": "Its integer kernels pay in wide layers that are quantized. Try --serving_runtime "
    "litert, or remove channels with channel-pruned.",
    "litert": LiteRT.advice,
}


class Serving(Target):
    @dataclass(frozen=True)
    class Options(Target.Options):
        serving_dir: str | None = None
        serving_runtime: str = "portable"
        signatures: str | None = None
        model: str | None = None
        allow_code: bool = False

    name, filename = "serving", "serving"
    companions = (publishing.REQUEST,)
    widths: tuple[int, ...] = (8, 7, 6, 5, 4, 3, 2)
    zeros_pay = codebooks_pay = timed = True
    _published: Path | None = None

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        form = self.options.serving_runtime
        self.advice, self._litert = _ADVICE[form], LiteRT() if form == "litert" else None
        if form == "x86":
            self.integer_kernels, self.channel_bytes = True, 12.0  # Each column has its sum too.
            self.activation_widths = (8, FLOAT_BITS)
        if self._litert:
            self.integer_kernels, self.codebooks_pay = True, False
            self.widths, self.fast_blocks = LiteRT.widths, LiteRT.fast_blocks
            self.channel_bytes += LiteRT.channel_bytes

    @property
    def chosen_by(self) -> str | None:
        portable = self.options.serving_runtime == self.Options.serving_runtime
        return None if portable else f"serving_runtime {self.options.serving_runtime}"

    def kernel_bytes(self, kernel: Any, bits: int, integers: Callable[[], Array]) -> float:
        beside = self._litert.kernel_bytes(kernel, bits, integers) if self._litert else 0
        return best_layout(integers().astype(np.int8), kernel.size).size + beside

    @property
    def required_by(self) -> str | None:
        return "serving_dir" if self.options.serving_dir else None

    @property
    def asked_by(self) -> str | None:
        own = "signatures" if self.options.signatures not in (None, NO_SIGNATURES) else None
        return super().asked_by or own

    def check(self) -> None:
        if self.options.serving_dir:
            publishing.check_model_directory(Path(self.options.serving_dir).expanduser())

    def start(self) -> None:
        if self._litert:
            self._litert.start()

    def publish(self, folder: Path) -> None:
        directory = Path(self.options.serving_dir).expanduser()
        self._published = publishing.publish(folder / self.filename / "1", directory)

    def instructions(self, model_name: str, folder: Path) -> list[str]:
        directory = self._published.parent if self._published else folder / self.filename
        added = (
            [f"Added version {self._published.name} to --serving_dir."] if self._published else []
        )
        request, flags = folder / publishing.REQUEST, ["--prefer_tflite_model=true"]
        return [
            *added,
            publishing.commands(model_name, directory, request, flags if self._litert else []),
        ]
