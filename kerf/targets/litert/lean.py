"""A transformer is traced with the few ops that LiteRT runs well at any sequence length."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from keras import layers

from kerf.nets.kernels import Kernel, find_kernels, is_reversible, is_stock
from kerf.nets.net import Net
from kerf.nets.profile import ATTENTION
from kerf.nets.tree import Hook, hooked


def lean_ops(net: Net, calibrated: bool) -> AbstractContextManager[None]:
    """A `calibrated` file keeps Keras's own normalisation, whose variance stays float there."""
    if net.origin is None and not any(isinstance(x, ATTENTION) for x in net.layers.values()):
        return hooked([])
    hooks: list[tuple[Any, Hook]] = []
    for kernel in find_kernels(net)[0]:
        layer = net.layers[kernel.layer_path]
        if kernel.by_token and not layer.mask_zero:
            hooks.append((layer, partial(_embedding, layer)))
        elif _is_trailing_product(kernel):
            hooks.append((layer, partial(_product, kernel)))
    for layer in () if calibrated else net.layers.values():
        usual = is_stock(layer, layers.LayerNormalization) and layer.center and layer.scale
        if (usual and not layer.rms_scaling) or is_stock(layer, layers.RMSNormalization):
            hooks.append((layer, partial(_normalized, layer)))
    steps = net.graph.steps if net.graph else ()
    hooks += [(x.operation, _indexed) for x in steps if type(x.operation).__name__ == "GetItem"]
    return hooked(hooks)


def _is_trailing_product(kernel: Kernel) -> bool:
    """Tell whether the layer turns the last axes of its input into the last of its output."""
    if not is_stock(layer := kernel.source, layers.EinsumDense):
        return is_stock(layer, layers.Dense)
    given, letters, result = layer.equation.replace(" ", "").replace("->", ",").split(",")
    read, made = letters[: len(kernel.layout.inputs)], letters[len(kernel.layout.inputs) :]
    plain = given.endswith(read) and result == given.removesuffix(read) + made
    return plain and not kernel.layout.groups and kernel.bias is layer.bias


def _product(kernel: Kernel, call: Callable[..., Any], x: Any, **options: Any) -> Any:
    """Keras flattens the tokens and back again with a dozen ops, which cut the delegate apart."""
    layer, (_, inputs, outputs), read = kernel.source, kernel.layout.shape, kernel.layout.inputs
    rank = len(x.shape) - len(read)
    x = _shaped(x, x, rank, [inputs]) if len(read) > 1 else x
    y = tf.matmul(x, tf.reshape(layer.kernel, (inputs, outputs)))
    y = y if layer.bias is None else y + tf.reshape(layer.bias, [-1])
    if len(made := layer.kernel.shape[len(read) :]) > 1:
        y = _shaped(y, x, rank, list(made))
    return layer.activation(y) if layer.activation else y


def _shaped(x: Any, like: Any, rank: int, last: list[int]) -> Any:
    """Reshape to the first `rank` axes of another tensor, and then these sizes."""
    known = like.shape.as_list()[:rank]
    if known.count(None) < 2:
        return tf.reshape(x, [size or -1 for size in known] + last)
    x = tf.reshape(x, tf.concat([tf.shape(like)[:rank], last], 0))
    x.set_shape(known + last)
    return x


def _embedding(layer: Any, call: Callable[..., Any], x: Any, reverse: bool = False) -> Any:
    """The op that looks integers up takes a flat list of tokens."""
    if not reverse:
        rows = tf.gather(layer.embeddings, tf.reshape(tf.cast(x, tf.int32), [-1]))
        return _shaped(rows, x, len(x.shape), [layer.output_dim])
    assert is_reversible(layer)
    logits = tf.matmul(
        x, tf.transpose(layer.embeddings) if layer.tie_weights else layer.reverse_embeddings
    )
    return tf.tanh(logits / cap) * cap if (cap := layer.logit_soft_cap) else logits


def _normalized(layer: Any, call: Callable[..., Any], x: Any) -> Any:
    """The converter would fold a last product with the gain into the next kernel, off its grid."""
    if np.ravel(layer.axis).tolist() not in ([-1], [len(x.shape) - 1]):
        return call(x)
    is_rms = isinstance(layer, layers.RMSNormalization)
    x = x if is_rms else x - tf.reduce_mean(x, -1, keepdims=True)
    inverse = tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + layer.epsilon)
    return x * (inverse * layer.scale) if is_rms else x * (inverse * layer.gamma) + layer.beta


def _indexed(call: Callable[..., Any], x: Any, key: Any) -> Any:
    """LiteRT's slices can't add an axis to a tensor that has two free ones."""
    if not isinstance(key, tuple) or not all(part in (None, slice(None)) for part in key):
        return call(x, key)
    for axis in (axis for axis, part in enumerate(key) if part is None):
        x = tf.expand_dims(x, axis)
    return x
