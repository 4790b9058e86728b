"""model.litertlm is a language model with its cache and its tokenizer, for LiteRT-LM."""

import importlib.util
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kerf.core.errors import KerfError
from kerf.targets.base import Target
from kerf.utils.arrays import Array

LEAST_GROUP = 32
"""The engine's kernels take groups of 4-bit weights in multiples of this."""
_MORE_OPS = 1500
"""A kernel of 6 bits adds about this many bytes of ops to the two graphs."""


def stored_bits(bits: int, inputs: int) -> int:
    """A row of a kernel must fill whole bytes."""
    if bits <= 4 and not inputs % 2:
        return 4
    return 6 if bits <= 6 and not inputs % 4 else 8


class LiteRTLM(Target):
    @dataclass(frozen=True)
    class Options(Target.Options):
        model: str | None = None
        chat_template: str | None = None
        bucket_size: int = 64
        latency_threads: int = 1

    name, filename = "litert-lm", "model.litertlm"
    widths = (8, 6, 4)
    channel_bytes = 4.0
    activation_widths = (8,)
    generates = integer_kernels = True
    untimed = "its time follows its bytes and the length of the text. Give --max_bytes"

    def group_size(self, kernel: Any, bits: int) -> int | None:
        inputs, wanted = kernel.layout.shape[1], self.options.bucket_size
        sizes = [x for x in range(LEAST_GROUP, inputs, LEAST_GROUP) if bits <= 4 and not inputs % x]
        return min(sizes, key=lambda size: max(size / wanted, wanted / size), default=inputs)

    def kernel_bytes(self, kernel: Any, bits: int, integers: Callable[[], Array]) -> float:
        inputs, group = kernel.layout.shape[1], self.group_size(kernel, bits) or 1
        # Groups have float16 scales, in place of the row's own.
        scales = 2 / group - self.channel_bytes / inputs if group < inputs else 0
        bits = stored_bits(bits, inputs)
        # Rows have zero points, and two planes have constant scales. Kernels of a size share them.
        rows = kernel.layout.shape[2] * (kernel.kind == "embedding" and group == inputs)
        return kernel.size * (bits / 8 + scales) + (bits == 6) * (_MORE_OPS + 8 * rows) + 8 * rows

    @property
    def chosen_by(self) -> str | None:
        return "chat_template" if self.options.chat_template else None

    def check(self) -> None:
        if not all(map(importlib.util.find_spec, ("litert_lm", "litert_lm_builder"))):
            raise KerfError(f'--deploy {self.name} needs its extra: pip install ".[{self.name}]".')

    def instructions(self, model_name: str, folder: Path) -> list[str]:
        code = (
            "import sys, litert_lm; engine = litert_lm.Engine(sys.argv[1]); "
            "print(engine.create_conversation(max_output_tokens=64).send_message(sys.argv[2]))"
        )
        command = ["python", "-c", code, str(folder / self.filename), "What is a kerf?"]
        return [f"To ask it something:\n  {shlex.join(command)}"]
