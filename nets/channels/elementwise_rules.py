"""This module has the rules for operations that treat each channel by itself."""

from functools import partial
from typing import Any

import keras
import numpy as np

from kerf.nets.channels.trace import Channels, Rule, Site, UnsupportedError

_ACTIVATIONS = """
    linear relu relu6 leaky_relu elu selu celu gelu silu swish hard_silu hard_swish sigmoid
    hard_sigmoid log_sigmoid tanh hard_tanh tanh_shrink soft_shrink hard_shrink softplus softsign
    squareplus mish exponential
"""
_UNARY = """
    ReLU LeakyReLU ELU Identity GaussianNoise GaussianDropout ActivityRegularization StochasticDepth
    Relu Relu6 LeakyRelu Elu Selu Celu Gelu Silu HardSilu Sigmoid HardSigmoid LogSigmoid Tanh
    HardTanh Softplus Softsign Mish Abs Absolute Negative Square Sqrt Rsqrt Exp Log Log1p Sin Cos
    Erf Reciprocal Cast Copy StopGradient
"""
_BINARY = "Add Subtract Multiply Divide TrueDivide Average Maximum Minimum Power CustomScaleLayer"
_SPATIAL = """
    MaxPooling AveragePooling GlobalMaxPooling GlobalAveragePooling ZeroPadding Cropping UpSampling
    SpatialDropout
"""


def acts_alone(activation: Any) -> bool:
    """Tell whether this is one of Keras's activations that never mix values, as softmax does."""
    if activation is None:
        return True
    stock = getattr(activation, "__module__", "").startswith("keras.")
    if isinstance(activation, keras.Layer):
        return stock and type(activation).__name__ in ("ReLU", "LeakyReLU", "ELU")
    return stock and getattr(activation, "__name__", "") in _ACTIVATIONS.split()


def unchanged(site: Site) -> Channels | None:
    return site.take()


def activation(site: Site) -> Channels | None:
    if not acts_alone(site.op.activation):
        raise UnsupportedError("its activation may mix channels")
    return site.take()


def softmax(site: Site) -> Channels | None:
    found = site.take()
    axes = site.op.axis
    if found and (axes is None or found.axis in np.atleast_1d(axes) % len(site.shape())):
        raise UnsupportedError("it normalises across channels")
    return found


def dropout(site: Site) -> Channels | None:
    found, shape = site.take(), site.op.noise_shape
    if found and shape is not None and shape[found.axis - len(site.shape())] not in (None, 1):
        raise UnsupportedError("its noise_shape fixes the width")
    return found


def with_constants(site: Site, names: tuple[str, ...]) -> Channels | None:
    if any(np.size(getattr(site.op, name)) > 1 for name in names):
        raise UnsupportedError("it has a constant for each channel")
    return site.take()


def broadcast(site: Site) -> Channels | None:
    """Tie the channels that meet in a sum, a product or the like."""
    rank = len(site.output_shape)
    operands = [i for i, tensor in enumerate(site.tensors) if not _is_mask(site, tensor)]
    tracked = {i: found for i in operands if (found := site.peek(i)) and len(found.numbers) > 1}
    if not tracked:
        return None
    # Counted from the end, as broadcasting aligns shapes.
    axes = {found.axis - len(site.shape(i)) for i, found in tracked.items()}
    if len(axes) > 1:
        raise UnsupportedError("its inputs have their channels on different axes")
    (axis,) = axes
    ragged = any(len(site.shape(i)) != rank for i in operands)
    if ragged and isinstance(site.op, keras.Layer) and axis != -1:
        raise UnsupportedError("its inputs differ in rank")
    given = [*site.args, *site.kwargs.values()]
    for constant in [*given, *keras.tree.flatten(given)]:
        if not any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(constant)):
            shape = tuple(getattr(constant, "shape", None) or np.shape(constant))
            if constant is not site.kwargs.get("mask") and len(shape) >= -axis and shape[axis] != 1:
                raise UnsupportedError("it has a constant for each channel")
    numbers = next(iter(tracked.values())).numbers
    for index in operands:
        shape = site.shape(index)
        if len(shape) >= -axis and shape[axis] != 1:
            site.trace.tie(numbers, site.along(axis, index))
    return site.output(axis, numbers)


def _is_mask(site: Site, tensor: Any) -> bool:
    return any(tensor is mask for mask in keras.tree.flatten(site.kwargs.get("mask")))


def spatial(site: Site) -> Channels | None:
    """Pass the channels through pooling, padding, cropping or resizing."""
    axis = site.channel_axis()
    return site.output(axis, site.along(axis))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_UNARY.split(), unchanged),
    **dict.fromkeys(_BINARY.split(), broadcast),
    **{f"{stem}{rank}D": spatial for stem in _SPATIAL.split() for rank in (1, 2, 3)},
    **dict.fromkeys(("Resizing", "CenterCrop", "MaxPool", "AveragePool", "Resize"), spatial),
    "Activation": activation,
    "Softmax": softmax,
    "LogSoftmax": softmax,
    "Dropout": dropout,
    "AlphaDropout": dropout,
    "Rescaling": partial(with_constants, names=("scale", "offset")),
    "Clip": partial(with_constants, names=("x_min", "x_max")),
}
