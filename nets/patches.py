"""This module cuts out the input patches that a convolution multiplies with its kernel."""

from typing import Any

import numpy as np

from kerf.utils.arrays import Array


def windows(x: Array, layer: Any, transposed: bool = False) -> Array:
    """Return a view (batch, *output positions, *kernel taps, channels) of a layer's input.

    A transposed convolution is the plain one, with a flipped kernel, over an input that has zeros
    between its values.
    """
    if layer.data_format == "channels_first":
        x = np.moveaxis(x, 1, -1)
    sizes, strides, rates = x.shape[1:-1], layer.strides, layer.dilation_rate
    spans = [(taps - 1) * rate + 1 for taps, rate in zip(layer.kernel_size, rates, strict=True)]
    if transposed:
        x = _spread_out(x, layer, spans)
        strides = (1,) * len(sizes)
    else:
        pads = [_padding(layer.padding, *axis) for axis in zip(sizes, spans, strides, strict=True)]
        x = np.pad(x, [(0, 0), *pads, (0, 0)])
    rank = len(sizes)
    view = np.lib.stride_tricks.sliding_window_view(x, spans, axis=tuple(range(1, rank + 1)))
    view = np.moveaxis(view, rank + 1, -1)
    return view[(slice(None), *(slice(None, None, step) for step in (*strides, *rates)))]


def _padding(mode: str, size: int, span: int, stride: int) -> tuple[int, int]:
    if mode == "causal":
        return span - 1, 0
    total = max((-(-size // stride) - 1) * stride + span - size, 0) if mode == "same" else 0
    return total // 2, total - total // 2


def _spread_out(x: Array, layer: Any, spans: list[int]) -> Array:
    shape = x.shape if layer.data_format == "channels_last" else np.moveaxis(x, -1, 1).shape
    made = layer.compute_output_shape(shape)
    outputs = made[1:-1] if layer.data_format == "channels_last" else made[2:]
    lengths, places = [], []
    for size, output, span, stride in zip(
        x.shape[1:-1], outputs, spans, layer.strides, strict=True
    ):
        start = span - 1 - _padding(layer.padding, output, span, stride)[0]
        lengths.append(output + span - 1)
        places.append(slice(start, start + (size - 1) * stride + 1, stride))
    spread = np.zeros((len(x), *lengths, x.shape[-1]), x.dtype)
    spread[(slice(None), *places)] = x
    return spread
