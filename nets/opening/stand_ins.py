"""A layer with weights of its own can't be opened, but a stock layer may compute the same."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import layers, ops

from kerf.nets.folding import has_own_convolution
from kerf.nets.hub.tasks import hub_classes
from kerf.nets.kernels import is_altered, is_reversible, is_stock
from kerf.nets.rewrite import copy_layer
from kerf.nets.tree import own_weights


class StandIn(NamedTuple):
    """The layer's weights are the original's, in order. `call` takes the original's arguments."""

    layer: Any
    call: Callable[..., Any]


def stand_in_for(layer: Any, is_reversed: bool, is_custom: bool) -> StandIn | None:
    """`is_reversed` says that an embedding also turns vectors into logits."""
    if is_stock(layer, layers.Dense, layers.EinsumDense) and not is_altered(layer):
        return _with_own_activation(layer)
    if is_stock(layer, layers.Conv2D) and not is_altered(layer) and not has_own_convolution(layer):
        return _depthwise(layer)
    if not (is_custom or is_reversible(layer)) or is_altered(layer):
        return None
    # Without a cache, which only `generate` gives it, this computes what the stock layer does.
    if "CachedMultiHeadAttention" in hub_classes(layer):
        return _attention(layers.MultiHeadAttention.from_config(layer.get_config()))
    weights = list(own_weights(layer).values())
    common = {"dtype": layer.dtype_policy, "trainable": layer.trainable}
    if is_reversible(layer) and is_reversed:
        stock = layers.ReversibleEmbedding.from_config(layer.get_config())
        return StandIn(stock, stock)
    if is_reversible(layer):
        table = layers.Embedding(*weights[0].shape, mask_zero=layer.mask_zero, **common)
        return StandIn(table, table)
    if len(weights) != len(layer.weights) or len(weights) != 1:
        return None
    if type(layer).__name__ == "PositionEmbedding" and len(weights[0].shape) == 2:
        return _positions(layers.Embedding(*weights[0].shape, **common))
    if len(weights[0].shape) == 1 and hasattr(layer, "epsilon") and _is_rms(layer, weights[0]):
        norm = layers.RMSNormalization(epsilon=layer.epsilon, **common)
        return StandIn(norm, norm)
    return None


def _depthwise(layer: Any) -> StandIn | None:
    """With one channel in each group, the same weights in the same order make a depthwise layer.

    Keras compiles a grouped convolution for each shape, and runtimes have no fast kernel for it.
    """
    if layer.groups == 1 or layer.kernel.shape[2] > 1 or len(set(layer.strides)) > 1:
        return None
    if layer.kernel_constraint:  # Its axes would mean others.
        return None
    config = {key.replace("kernel_r", "depthwise_r"): x for key, x in layer.get_config().items()}
    for key in ("filters", "groups", "kernel_initializer", "kernel_constraint"):
        del config[key]
    stock = layers.DepthwiseConv2D.from_config(
        config | {"depth_multiplier": layer.filters // layer.groups}
    )
    return StandIn(stock, stock)


def _attention(stock: Any) -> StandIn:
    def call(*args: Any, **kwargs: Any) -> Any:
        return stock(*args, **{name: x for name, x in kwargs.items() if x is not None})

    return StandIn(stock, call)


def _with_own_activation(layer: Any) -> StandIn | None:
    """KerasHub's own activations are functions of stock operations, so they are traced too."""
    if not getattr(layer.activation, "__module__", "").startswith("keras_hub."):
        return None
    linear = copy_layer(layer, {"activation": None})
    return StandIn(linear, lambda x, **_: layer.activation(linear(x)))


def _positions(table: Any) -> StandIn:
    def call(inputs: Any, start_index: int = 0, positions: Any = None) -> Any:
        if positions is None:
            # Counting along the inputs keeps the positions in the graph at a fixed length too.
            sizes = ops.shape(inputs)
            like = next((size.tensor for size in sizes if hasattr(size, "tensor")), inputs)
            like = like[..., 0] if len(like.shape) == len(sizes) else like
            positions = ops.cumsum(ops.ones_like(like, "int32"), axis=-1) + (start_index - 1)
        return table(positions)

    return StandIn(table, call)


def _is_rms(layer: Any, scale: Any) -> bool:
    """KerasHub has an RMS norm for each family of models, and a few compute something else."""
    x = np.random.default_rng(0).normal(1, 1, (2, 3, *scale.shape)).astype(np.float32)
    wanted = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + layer.epsilon) * scale.numpy()
    try:
        return bool(np.allclose(layer(x), wanted, 1e-3, 1e-5))
    except Exception:  # It may take other inputs altogether.
        return False
