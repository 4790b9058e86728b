"""This module makes the arithmetic of searching and training faster."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from kerf.nets.kernels import CONVOLUTIONS, is_stock
from kerf.nets.net import Net
from kerf.nets.strides import unit_strides
from kerf.nets.tree import hooked, layers_by_path, overridden
from kerf.utils.onednn import cpu_flags

_FOLLOWERS = (layers.BatchNormalization, layers.ReLU, layers.Activation, layers.Add)
_PRODUCTS = (
    layers.Dense,
    layers.EinsumDense,
    layers.MultiHeadAttention,
    layers.GroupQueryAttention,
)


def cpu_has_bfloat16() -> bool:
    """Tell whether TensorFlow will run bfloat16 convolutions natively here."""
    try:
        from tensorflow.python.util._pywrap_util_port import IsMklEnabled
    except ImportError:
        return False
    native = bool({"avx512_bf16", "amx_bf16"} & cpu_flags())
    return native and IsMklEnabled() and not tf.config.list_logical_devices("GPU")


def is_plain_convolution(layer: Any) -> bool:
    return (
        is_stock(layer, layers.Conv2D)
        and layer.groups == 1
        and max(layer.dilation_rate) == 1
        and layer.data_format == "channels_last"
    )


@contextmanager
def sped_up(net: Net, precision: str) -> Iterator[None]:
    """Trace a graph with quicker ops, and with convolutions and products at this precision."""
    with at_precision(net, precision), quicker_ops(net.layers.values()):
        yield


@contextmanager
def at_precision(net: Net, precision: str) -> Iterator[None]:
    products = [] if precision == "float32" else _lowered_products(net)
    lowered = [] if precision == "float32" else _lowered_maps(net)
    lowered += [part for layer in products for part in layers_by_path(layer).values()]
    with (
        overridden(net.legal_names),  # Once, since devices call the net from several threads.
        in_float32(net),
        _with_policy(lowered, f"mixed_{precision}"),
        hooked((layer, _raised) for layer in products),
    ):
        yield


@contextmanager
def quicker_ops(among: Collection[Any]) -> Iterator[None]:
    """Every gradient must be taken under this, since it also avoids one that crashes oneDNN."""
    norms = (x for x in among if is_stock(x, layers.BatchNormalization))
    with unit_strides(among), hooked((x, partial(_fused_batch_norm, x)) for x in norms):
        yield


def in_pairs(net: Net) -> AbstractContextManager[None]:
    """Convolve a lone sample twice over in an eager pass. `utils/onednn.py` says why."""

    def paired(convolve: Callable[..., Any], inputs: Any, kernel: Any) -> Any:
        if inputs.shape[0] != 1:
            return convolve(inputs, kernel)
        return convolve(tf.concat([inputs, inputs], 0), kernel)[:1]

    chosen = (x for x in net.layers.values() if is_stock(x, *CONVOLUTIONS))
    return overridden((x, "convolution_op", partial(paired, x.convolution_op)) for x in chosen)


def in_float32(net: Net) -> AbstractContextManager[None]:
    """Suspend a model's own mixed precision, which most CPUs and LiteRT can only emulate."""
    mixed = [x for x in net.layers.values() if x.dtype_policy.name.startswith("mixed_")]
    return _with_policy(mixed, "float32")


@contextmanager
def _with_policy(chosen: list[Any], policy: str) -> Iterator[None]:
    policies = [layer.dtype_policy for layer in chosen]
    try:
        for layer in chosen:
            layer.dtype_policy = policy
        yield
    finally:
        for layer, own in zip(chosen, policies, strict=True):
            layer.dtype_policy = own


def _lowered_maps(net: Net) -> list[Any]:
    """Return the convolutions and the cheap layers behind them. Keras casts back for the rest."""
    if net.graph is None:
        return []
    lowered: list[Any] = []
    tensors: set[int] = set()
    for step in net.graph.steps:
        layer = step.operation
        follows = is_stock(layer, *_FOLLOWERS) and tensors.issuperset(step.inputs)
        readers = net.graph.readers.get(step.outputs[0], [])
        # An output keeps its precision, and so does what a bare `keras.ops` call reads.
        inner = readers and all(
            (isinstance(r.operation, layers.Layer) and r.operation.autocast)
            or is_stock(r.operation, *_FOLLOWERS)
            for r in readers
        )
        if (is_plain_convolution(layer) or follows) and inner and layer.compute_dtype == "float32":
            lowered.append(layer)
            tensors.update(step.outputs)
    return lowered


def _lowered_products(net: Net) -> list[Any]:
    """Return the dense and attention layers, at any depth, but for those that make an output."""

    def within(operation: Any) -> list[Any]:
        parts = layers_by_path(operation).values() if isinstance(operation, layers.Layer) else ()
        found = [layer for layer in parts if is_stock(layer, *_PRODUCTS)]
        projections = {id(x) for each in found for path, x in layers_by_path(each).items() if path}
        return [layer for layer in found if id(layer) not in projections]

    last, feeding = within(net.model)[-1:] if net.graph is None else [], set[int]()
    for step in reversed(net.graph.steps if net.graph else []):
        own, feeds = within(step.operation), not feeding.isdisjoint(step.outputs)
        last += [] if feeds else own[-1:]
        if own or feeds or is_stock(step.operation, *CONVOLUTIONS):
            feeding.update(step.inputs)
    return [x for x in within(net.model) if x not in last and x.compute_dtype == "float32"]


def _raised(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Give float32 back, since any code may read it, and sums and softmaxes need the precision."""
    return keras.tree.map_structure(lambda x: tf.cast(x, tf.float32), call(*args, **kwargs))


def _fused_batch_norm(
    layer: Any, call: Callable[..., Any], inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Run one kernel in place of Keras 3's dozen element-wise ones, a third of a training step.

    With fixed statistics in float32, Keras needs only two, which are faster than this one.
    """
    learning = bool(training and layer.trainable)
    if (
        (not learning and layer.compute_dtype == "float32")
        or len(inputs.shape) != 4
        or layer.axis not in (-1, 3)
        or mask is not None
        or inputs.dtype == tf.float64
        or getattr(layer, "renorm", False)
        or (training and layer.synchronized)
    ):
        return call(inputs, training=training, mask=mask)
    inputs = tf.cast(inputs, layer.compute_dtype)
    mean, variance = layer.moving_mean, layer.moving_variance
    outputs, batch_mean, batch_variance = tf.compat.v1.nn.fused_batch_norm(
        inputs,
        layer.gamma.value if layer.scale else tf.ones(mean.shape),
        layer.beta.value if layer.center else tf.zeros(mean.shape),
        None if learning else mean.value,
        None if learning else variance.value,
        epsilon=layer.epsilon,
        is_training=learning,
    )
    if learning:
        # The kernel reports the unbiased variance; Keras tracks the biased one.
        count = tf.cast(tf.size(inputs) // mean.shape[0], tf.float32)
        batch_variance *= (count - 1) / count
        mean.assign(mean * layer.momentum + batch_mean * (1 - layer.momentum))
        variance.assign(variance * layer.momentum + batch_variance * (1 - layer.momentum))
    return outputs
