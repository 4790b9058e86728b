"""A workload is the unit in which a target's runtime is timed."""

import math
from typing import NamedTuple

from kerf.core.quantized import FLOAT_BITS
from kerf.utils.arrays import Array


class Workload(NamedTuple):
    """This is a kernel's work on one sample, as a plain convolution. A dense layer has one tap."""

    depthwise: bool
    positions: int
    taps: int
    inputs: int
    outputs: int
    bits: int = FLOAT_BITS
    """These are the weights' bits. Below 32, the activations have 8."""
    block_density: float = 1.0
    """Below 1, this share of the target's fast blocks is not zero, and it is a dense layer."""

    def shapes(self, batch: int) -> tuple[tuple[int, ...], ...]:
        """Return the input, the window and the output of an unpadded convolution of this work."""
        (height, width), (tall, wide) = _sides(self.positions), _sides(self.taps)
        inputs = (batch, height + tall - 1, width + wide - 1, self.inputs)
        return inputs, (tall, wide), (batch, height, width, self.outputs)


class FastBlocks(NamedTuple):
    """A runtime's integer dense layers skip the zeros that come in such blocks."""

    inputs: int
    """A block is this many consecutive inputs of one output."""
    least_sparsity: float
    """With fewer zero blocks than this share, a layer keeps the dense kernel."""
    most_inputs: int

    @property
    def pattern(self) -> str:
        return f"{self.inputs}x1"

    def size(self, weights: int, density: Array) -> Array:
        """Return a kernel's bytes. A block takes one for each weight, and one for its place."""
        return weights * density * (1 + 1 / self.inputs)


class Arena(NamedTuple):
    """A runtime keeps a model's activations in one block of RAM, by these rules."""

    activation_bytes: int
    channel_multiple: int = 1
    """A tensor's channels are padded to a multiple of this."""
    channel_bytes: int = 0
    """It keeps this many throughout for each output channel that has a scale of its own."""
    unpacked: int = 0
    """It expands up to this many of a narrow kernel's weights to bytes while it uses them.

    Where there is no room for a whole kernel, the op is cut into slices of at least this size.
    """
    slice_bytes: int = 0
    """Each slice adds this many to the file."""


def _sides(area: int) -> tuple[int, int]:
    height = max(side for side in range(1, math.isqrt(area) + 1) if area % side == 0)
    return height, area // height
