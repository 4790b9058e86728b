"""An offset is the bias, or BatchNorm mean, that can absorb a shift in a kernel's output."""

from dataclasses import dataclass
from typing import Any

from kerf.nets.kernels import Kernel
from kerf.nets.linear import following_norm, linear_step
from kerf.nets.net import Net
from kerf.utils.arrays import Array


@dataclass(frozen=True)
class Offset:
    variable: Any
    sign: float

    def shifted(self, start: Array, shift: Array) -> Array:
        """Return the variable's value that adds `shift` to each output, compared with `start`."""
        return start + self.sign * shift.reshape(start.shape)


def find_offset(net: Net, kernel: Kernel) -> Offset | None:
    if kernel.bias is not None:
        return Offset(kernel.bias, 1.0)
    step = linear_step(net, kernel)
    norm = following_norm(net, step) if step else None
    return Offset(norm.operation.moving_mean, -1.0) if norm else None
