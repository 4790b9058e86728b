"""From the converter's float file to the integer one, with its figures for the report."""

from collections import Counter
from dataclasses import dataclass

from kerf.core.quantized import Quantized
from kerf.targets.litert.integer.calibration import Calibration
from kerf.targets.litert.integer.flatbuffer import File
from kerf.targets.litert.integer.rewrite import Rewriter
from kerf.targets.litert.integer.weights import Recogniser


@dataclass(frozen=True)
class IntegerModel:
    content: bytes
    kernel_types: dict[str, int]
    """How many kernels are stored in each type."""
    left_float: dict[tuple[str, str], int]
    """How many ops stay float, by op and reason."""


def to_integers(
    content: bytes,
    quantized: Quantized,
    calibration: Calibration | None,
    integer_io: bool,
    nibbles: bool = True,
) -> IntegerModel:
    """Without `nibbles`, 4-bit kernels are stored as int8."""
    file, recogniser = File(content), Recogniser(quantized.weights.values())
    types: Counter[str] = Counter()
    left: Counter[tuple[str, str]] = Counter()
    for index, graph in enumerate(file.model.subgraphs):
        # The other graphs are the bodies of loops, whose tensors calibration can't see.
        rewriter = Rewriter(file, graph, recogniser, None if index else calibration, nibbles)
        rewriter.run(integer_io and not index)
        types += rewriter.kernel_types
        for (name, reason), count in rewriter.left_float.items():
            left[name, "it is inside a loop" if index else reason] += count
    return IntegerModel(file.finished(), dict(types), dict(left) if calibration else {})
