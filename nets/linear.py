"""This module finds the linear steps that start at a kernel: its layer, and perhaps a BatchNorm."""

from typing import Any

import numpy as np
from keras import layers

from kerf.nets.graph import Step
from kerf.nets.kernels import Kernel, is_stock
from kerf.nets.net import Net
from kerf.utils.arrays import Array


def linear_step(net: Net, kernel: Kernel) -> Step | None:
    """Return the one step whose output is this kernel's product plus a bias, channels last."""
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
    """Return the BatchNorm that reads this step's channels, if it alone does and reads no more."""
    assert net.graph is not None
    reader = net.graph.only_reader(step)
    if reader is None or not is_stock(reader.operation, layers.BatchNormalization):
        return None
    last = reader.operation.axis in (-1, len(step.node.outputs[0].shape) - 1)
    return reader if last and len(net.graph.calls(reader.operation)) == 1 else None


def norm_gain(norm: Any) -> Array:
    """Return the factor by which a BatchNorm multiplies each channel at inference."""
    gain = 1 / np.sqrt(norm.moving_variance.numpy() + norm.epsilon)
    return gain * norm.gamma.numpy() if norm.scale else gain
