"""This module finds the linear steps that start at a kernel: its layer, and perhaps a BatchNorm."""

from typing import Any

import numpy as np
from keras import layers

from kerf.nets.graph import Step
from kerf.nets.internals import attention_parts
from kerf.nets.kernels import Kernel, is_reversible, is_stock
from kerf.nets.net import Net
from kerf.utils.arrays import Array


def linear_step(net: Net, kernel: Kernel) -> Step | None:
    """Return the one step whose output is this kernel's product plus a bias, channels last."""
    layer = kernel.source
    if net.graph is None or kernel.kind == "recurrent" or kernel.path.endswith("depthwise_kernel"):
        return None
    calls = net.graph.calls(layer)
    if len(calls) != 1 or is_stock(layer, layers.EinsumDense) or is_reversible(layer):
        return None
    plain = getattr(layer.activation, "__name__", "") == "linear"
    last = getattr(layer, "data_format", "channels_last") == "channels_last"
    return calls[0] if plain and last else None


def following_norm(net: Net, step: Step) -> Step | None:
    """Return the BatchNorm that reads this step's channels, if it alone does and reads no more.

    One that goes by its batch's statistics is no linear step.
    """
    assert net.graph is not None
    reader = net.graph.only_reader(step)
    if reader is None or not is_stock(reader.operation, layers.BatchNormalization):
        return None
    if reader.training and reader.operation.trainable:
        return None
    last = reader.operation.axis in (-1, len(step.node.outputs[0].shape) - 1)
    return reader if last and len(net.graph.calls(reader.operation)) == 1 else None


def projecting_step(net: Net, kernel: Kernel) -> Step | None:
    """Do as `linear_step`, but also for the projection that ends an attention layer."""
    if step := linear_step(net, kernel):
        return step
    source = kernel.source
    if net.graph is None or not is_stock(source, layers.EinsumDense):
        return None
    owner = net.layers[
        kernel.layer_path.rpartition("/")[0] if not net.graph.calls(source) else kernel.layer_path
    ]
    attends = is_stock(owner, layers.MultiHeadAttention, layers.GroupQueryAttention)
    ends = owner is source or (attends and attention_parts(owner)["output"] is source)
    plain = getattr(source.activation, "__name__", "") == "linear"
    calls = net.graph.calls(owner)
    one_axis = len(kernel.layout.outputs) == 1 and not kernel.layout.groups
    fits = ends and plain and one_axis and len(calls) == 1
    return (
        calls[0] if fits and calls[0].node.outputs[0].shape[-1] == kernel.layout.shape[2] else None
    )


def following_sum(net: Net, step: Step) -> tuple[Step, int] | None:
    """Return the sum that alone reads this step's output, and the place of its other input."""
    assert net.graph is not None
    reader = net.graph.only_reader(step)
    if reader and is_stock(reader.operation, layers.Dropout):
        return following_sum(net, reader)
    if reader is None or len(reader.inputs) != 2:
        return None
    kind = type(reader.operation)
    is_sum = kind.__name__ == "Add" and kind.__module__.startswith("keras.")
    same_shape = len({tensor.shape for tensor in reader.node.input_tensors}) == 1
    return (reader, int(reader.inputs[0] == step.outputs[0])) if is_sum and same_shape else None


def norm_gain(norm: Any) -> Array:
    """Return the factor by which a BatchNorm multiplies each channel at inference."""
    gain = 1 / np.sqrt(norm.moving_variance.numpy() + norm.epsilon)
    return gain * norm.gamma.numpy() if norm.scale else gain
