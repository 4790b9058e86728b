"""model.kerf holds the architecture and the entropy-coded weights, as docs/packed.md describes."""

from collections.abc import Callable
from typing import Any

from kerf.core.quantized import entropy_bits
from kerf.targets.base import Target
from kerf.utils.arrays import Array


class Packed(Target):
    name, filename = "packed", "model.kerf"
    widths = (8, 7, 6, 5, 4, 3, 2)
    channel_bytes = 3.3  # Both are rounded to 16 bits, of which the exponents code well.
    entropy_coded = codes_floats = restores_model = True

    def kernel_bytes(self, kernel: Any, bits: int, integers: Callable[[], Array]) -> float:
        values = integers()
        # The coder's table has a byte for each level.
        return entropy_bits(values) / 8 * (kernel.size / values.size) + 2**bits
