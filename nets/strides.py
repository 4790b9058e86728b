"""This module keeps the filter gradient of a strided 1x1 convolution away from oneDNN.

On some processors with AVX-512 that gradient kills the process, as with 8 or 12 channels at
60 x 60 and stride 2. Such a convolution only reads every n-th position, so picking those first
and then convolving with stride 1 computes the same.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import tensorflow as tf

from kerf.nets.kernels import CONVOLUTIONS, DEPTHWISE, SEPARABLE, TRANSPOSED, is_stock
from kerf.nets.tree import overridden


def unit_strides(among: Iterable[Any]) -> AbstractContextManager[None]:
    """Run every strided convolution of one tap with stride 1, for a while."""
    changes = []
    for layer in among:
        if (method := _convolving_method(layer)) and max(layer.kernel_size) == 1 < max(
            layer.strides
        ):
            run = _spread_first if isinstance(layer, TRANSPOSED) else _sliced_first
            changes.append((layer, method, partial(run, layer, getattr(layer, method))))
    return overridden(changes)


def _convolving_method(layer: Any) -> str | None:
    """Return the name of the method that applies the layer's strides to its first argument."""
    if is_stock(layer, *CONVOLUTIONS, *DEPTHWISE, *SEPARABLE, *TRANSPOSED):
        return "call"
    if isinstance(layer, CONVOLUTIONS):  # A subclass's own call may use its input in other ways.
        return "convolution_op"
    is_conv_lstm_cell = type(layer).__module__.startswith("keras.") and hasattr(layer, "input_conv")
    return "input_conv" if is_conv_lstm_cell else None


def _first_axis(layer: Any) -> int:
    return 2 if layer.data_format == "channels_first" else 1


def _sliced_first(layer: Any, convolve: Callable[..., Any], x: Any, *args: Any, **kw: Any) -> Any:
    for axis, stride in enumerate(layer.strides, _first_axis(layer)):
        x = _every(x, axis, stride)
    with overridden([(layer, "strides", (1,) * len(layer.strides))]):
        return convolve(x, *args, **kw)


def _every(x: Any, axis: int, stride: int) -> Any:
    """Pick every n-th position. A plain slice is eight times as fast as a strided one."""
    shape = list(x.shape)
    if None in shape[1:] or shape[axis] % stride:
        return x[(*[slice(None)] * axis, slice(None, None, stride))]
    run, shape[axis] = math.prod(shape[axis + 1 :]), shape[axis] // stride
    picked = tf.slice(tf.reshape(x, (-1, stride * run)), (0, 0), (-1, run))
    return tf.reshape(picked, (shape[0] or -1, *shape[1:]))


def _spread_first(layer: Any, convolve: Callable[..., Any], x: Any) -> Any:
    """Put zeros between the input's positions, as a transposed convolution's stride does."""
    for index, stride in enumerate(layer.strides):
        axis = _first_axis(layer) + index
        # Keras's own shape rule says how many positions follow the last one of the input.
        one = [size or 1 for size in x.shape]
        one[axis] = 1
        tail = layer.compute_output_shape(one)[axis]
        shape = [size or tf.shape(x)[at] for at, size in enumerate(x.shape)]
        length = shape[axis]
        shape[axis] = length * stride
        x = tf.reshape(tf.stack([x, *[tf.zeros_like(x)] * (stride - 1)], axis + 1), shape)
        x = x[(*[slice(None)] * axis, slice((length - 1) * stride + tail))]
    plain = [(layer, "strides", (1,) * len(layer.strides)), (layer, "output_padding", None)]
    with overridden(plain):
        return convolve(x)
