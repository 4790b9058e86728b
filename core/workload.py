"""A workload is the unit in which a target's runtime is timed."""

import math
from typing import NamedTuple

from kerf.core.quantized import FLOAT_BITS


class Workload(NamedTuple):
    """This is a kernel's work on one sample, as a plain convolution. A dense layer has one tap."""

    depthwise: bool
    positions: int
    taps: int
    inputs: int
    outputs: int
    bits: int = FLOAT_BITS
    """These are the weights' bits. Below 32, the activations have 8."""

    def shapes(self, batch: int) -> tuple[tuple[int, ...], ...]:
        """Return the input, the window and the output of an unpadded convolution of this work."""
        (height, width), (tall, wide) = _sides(self.positions), _sides(self.taps)
        inputs = (batch, height + tall - 1, width + wide - 1, self.inputs)
        return inputs, (tall, wide), (batch, height, width, self.outputs)


def _sides(area: int) -> tuple[int, int]:
    height = max(side for side in range(1, math.isqrt(area) + 1) if area % side == 0)
    return height, area // height
