"""Where a change in the mean of a kernel's output can be put right."""

from dataclasses import dataclass
from typing import Any

from keras import layers

from kerf.nets.graph import Step
from kerf.nets.kernels import Kernel, is_stock
from kerf.nets.net import Net
from kerf.utils.arrays import Array


@dataclass(frozen=True)
class Offset:
    variable: Any
    sign: float

    def shifted(self, start: Array, shift: Array) -> Array:
        """The variable's value that adds `shift` to each output, compared with `start`."""
        return start + self.sign * shift.reshape(start.shape)


def linear_step(net: Net, kernel: Kernel) -> Step | None:
    """The one step whose output is this kernel's product plus a bias, channels last."""
    layer = kernel.source
    if net.graph is None or kernel.kind == "recurrent" or kernel.path.endswith("depthwise_kernel"):
        return None
    calls = net.graph.calls(layer)
    if len(calls) != 1 or is_stock(layer, layers.EinsumDense):
        return None
    plain = getattr(layer.activation, "__name__", "") == "linear"
    last = getattr(layer, "data_format", "channels_last") == "channels_last"
    return calls[0] if plain and last else None


def following_norm(net: Net, step: Step) -> Step | None:
    """The BatchNorm that reads this step's channels, if it alone does and reads nothing else."""
    assert net.graph is not None
    reader = net.graph.only_reader(step)
    if reader is None or not is_stock(reader.operation, layers.BatchNormalization):
        return None
    last = reader.operation.axis in (-1, len(step.node.outputs[0].shape) - 1)
    return reader if last and len(net.graph.calls(reader.operation)) == 1 else None


def find_offset(net: Net, kernel: Kernel) -> Offset | None:
    if kernel.bias is not None:
        return Offset(kernel.bias, 1.0)
    step = linear_step(net, kernel)
    norm = following_norm(net, step) if step else None
    return Offset(norm.operation.moving_mean, -1.0) if norm else None
