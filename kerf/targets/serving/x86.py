"""Dense layers and wide convolutions are traced with oneDNN's integer kernels.

With x = step counts + low and W = integers scales, a layer gives
x W = (counts integers) step scales + low sum(W). Only the first product is large.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from keras import layers

from kerf.core.quantized import Integers
from kerf.nets.folding import has_own_convolution
from kerf.nets.kernels import Kernel, find_kernels, is_stock
from kerf.nets.net import Net
from kerf.nets.portable import with_leading_axes
from kerf.nets.speedups import is_plain_convolution
from kerf.targets.serving import onednn_ops
from kerf.utils.arrays import Array

NARROWEST_CONVOLUTION = 128
"""With fewer input or output channels, rounding the maps costs what the kernel saves."""


class IntegerProduct:
    """This stands in for a layer's `call`."""

    def __init__(self, kernel: Kernel, integers: Array, scales: Array) -> None:
        """`integers` is the kernel as a matrix, and `scales` has a value for each column."""
        self.layer, self._layout = kernel.source, kernel.layout
        self._is_map = kernel.kind == "convolution" and kernel.variable.shape[:2] != (1, 1)
        self._is_map |= kernel.stride > 1
        bias = 0 * scales if kernel.bias is None else kernel.bias.numpy().ravel()
        sums = (integers.sum(0, dtype=np.int64) * scales).astype(np.float32)
        held = integers.reshape(kernel.variable.shape) if self._is_map else integers
        self._integers, self._scales, self._sums, self._bias = (
            tf.Variable(values, trainable=False) for values in (held, scales, sums, bias)
        )

    def __call__(self, _: Any, inputs: Any, **__: Any) -> Any:
        if self._is_map:
            multiply = partial(onednn_ops.convolve, strides=self.layer.strides)
            outputs = self._product(multiply, self._padded(inputs))
        else:
            layout = self._layout
            leading = len(inputs.shape) - (
                1 if hasattr(self.layer, "strides") else len(layout.inputs)
            )
            trailing = [layout.split[axis] for axis in layout.outputs]
            outputs = self._product(onednn_ops.matmul, self._rows(inputs))
            if leading != 1 or len(trailing) != 1:
                outputs = with_leading_axes(outputs, inputs, leading, trailing)
        return self.layer.activation(outputs)

    def with_rounding(self, inputs: Any) -> Any:
        """Return the values that the integer kernel takes these inputs for."""
        values = inputs if self._is_map else self._rows(inputs)
        counts, step, low = onednn_ops.rounded(values, range(1, len(values.shape)))
        return tf.reshape(tf.cast(counts, tf.float32) * step + low, tf.shape(inputs))

    def _product(self, multiply: onednn_ops.Multiply, values: Any) -> Any:
        counts, step, low = onednn_ops.rounded(values, range(1, len(values.shape)))
        sums = multiply(counts, self._integers)
        return sums * (step * self._scales) + tf.nn.bias_add(low * self._sums, self._bias)

    def _rows(self, inputs: Any) -> Any:
        return inputs if len(inputs.shape) == 2 else tf.reshape(inputs, [-1, self._layout.shape[1]])

    def _padded(self, maps: Any) -> Any:
        """Pad before rounding, since the kernel would pad with the count that stands for `low`."""
        if self.layer.padding == "valid":
            return maps
        sides = []
        for axis, size, stride in zip(
            (1, 2), self.layer.kernel_size, self.layer.strides, strict=True
        ):
            length = maps.shape[axis] or tf.shape(maps)[axis]
            total = size - 1 - (length - 1) % stride
            total = max(total, 0) if isinstance(total, int) else tf.maximum(total, 0)
            sides.append([total // 2, total - total // 2])
        return tf.pad(maps, [[0, 0], *sides, [0, 0]])


def integer_products(net: Net, weights: Mapping[str, Integers]) -> dict[str, IntegerProduct]:
    """Return, by kernel path, a product for each layer that oneDNN has an integer kernel for."""
    products = {}
    for kernel in find_kernels(net)[0]:
        if (form := weights.get(kernel.path)) and _has_integer_kernel(kernel):
            (scales,) = kernel.to_matrix(np.broadcast_to(form.scales, form.values.shape))
            if (scales == scales[0]).all():
                (integers,) = kernel.to_matrix(form.values)
                products[kernel.path] = IntegerProduct(kernel, integers, scales[0].copy())
    return products


def _has_integer_kernel(kernel: Kernel) -> bool:
    layer = kernel.source
    if is_stock(layer, layers.EinsumDense):
        given, letters, result = layer.equation.replace("->", ",").replace(" ", "").split(",")
        inputs, outputs = letters[: len(kernel.layout.inputs)], letters[len(kernel.layout.inputs) :]
        is_matrix = given.endswith(inputs) and result == given.removesuffix(inputs) + outputs
        return bool(inputs) and is_matrix and (layer.bias is None or kernel.bias is not None)
    if is_plain_convolution(layer) and not has_own_convolution(layer):
        return min(kernel.variable.shape[-2:]) >= NARROWEST_CONVOLUTION
    return is_stock(layer, layers.Dense)
