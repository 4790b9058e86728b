"""Some layers are traced otherwise for TFLite Micro, which lacks the ops that Keras would use."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf
from keras import layers

from kerf.nets.kernels import is_altered, is_stock
from kerf.nets.net import Net
from kerf.nets.tree import Hook

SCOPE = "kerf_layer"
"""Each layer's ops are named under this and the layer's place, so that a refusal can name it."""


def plain_hooks(net: Net) -> list[tuple[Any, Hook]]:
    hooks: list[tuple[Any, Hook]] = []
    for layer in net.layers.values():
        if is_stock(layer, layers.Embedding) and not is_altered(layer):
            hooks.append((layer, partial(_looked_up, layer)))
        elif is_stock(layer, layers.UpSampling2D) and layer.interpolation == "nearest":
            hooks += [(layer, partial(_resized, layer))] * (layer.data_format == "channels_last")
        elif is_stock(layer, layers.UpSampling1D):
            hooks.append((layer, partial(_stretched, layer)))
    return hooks


def operations(net: Net) -> list[tuple[str, Any]]:
    """Return the layers, and the `keras.ops` functions of the graph, with their paths."""
    steps = [(step.path, step.operation) for step in (net.graph.steps if net.graph else ())]
    return [(path, each) for path, each in {**net.layers, **dict(steps)}.items() if path]


def naming_hooks(net: Net) -> list[tuple[Any, Hook]]:
    return [(each, partial(_named, place)) for place, (_, each) in enumerate(operations(net))]


def _named(place: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with tf.name_scope(f"{SCOPE}{place}x"):
        return call(*args, **kwargs)


def _looked_up(layer: Any, call: Callable[..., Any], x: Any) -> Any:
    return tf.gather(layer.embeddings, tf.cast(x, tf.int32))


def _resized(layer: Any, call: Callable[..., Any], x: Any) -> Any:
    sides = [side * factor for side, factor in zip(x.shape[1:3], layer.size, strict=True)]
    return tf.raw_ops.ResizeNearestNeighbor(images=x, size=sides)


def _stretched(layer: Any, call: Callable[..., Any], x: Any) -> Any:
    size = (1, x.shape[1] * layer.size)
    return tf.squeeze(tf.raw_ops.ResizeNearestNeighbor(images=x[:, None], size=size), 1)
