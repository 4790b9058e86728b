"""This module has the rules for the layers whose weights run along channels."""

import re
from typing import Any

import numpy as np

from kerf.nets.channels.elementwise_rules import acts_alone
from kerf.nets.channels.trace import Channels, Rule, Site, UnsupportedError, count
from kerf.nets.internals import attention_parts
from kerf.nets.rewrite import Edit
from kerf.nets.tree import own_weights
from kerf.utils.arrays import Array


def _finish(site: Site, numbers: Array) -> Channels:
    site.cut(site.op.bias, -1, numbers)
    if not acts_alone(site.op.activation):
        site.trace.pin(numbers, f"the activation of {site.step.path} may mix them")
    return site.output(site.channel_axis(), numbers)


def _mixing(site: Site, weight: Any, given: Array, axes: tuple[int, int], width: str) -> Channels:
    made = site.produce(weight.shape[axes[1]])
    site.cut(weight, axes[0], given, summed=True)
    site.cut(weight, axes[1], made)
    site.resize(**{width: made})
    return _finish(site, made)


def dense(site: Site) -> Channels:
    return _mixing(site, site.op.kernel, site.along(-1), (0, 1), "units")


def einsum_dense(site: Site) -> Channels:
    """Where the kernel reads or makes several axes, the first is that of the attention heads."""
    layer = site.op
    match = re.fullmatch(r"([a-zA-Z.]*)(\w\w?),\2(\w\w?)->\1\3", layer.equation.replace(" ", ""))
    if match is None or layer.bias_axes not in (None, match[3]):
        raise UnsupportedError(f"its equation {layer.equation} is not a plain dense product")
    read, axes = len(match[2]), len(match[3])
    site.cut(layer.kernel, 0, site.along(-read), summed=True)
    made = site.produce(layer.kernel.shape[read], "/heads" if axes > 1 else "")
    site.cut(layer.kernel, read, made)
    site.cut(layer.bias, -axes, made)
    if not acts_alone(layer.activation):
        site.trace.pin(made, f"the activation of {site.step.path} may mix them")
    shape = tuple(layer.partial_output_shape)
    before, after = shape[:-axes], shape[len(shape) - axes + 1 :]
    site.edit(lambda kept: Edit({"output_shape": (*before, count(kept, made), *after)}))
    return site.output(-axes, made)


def convolution(site: Site) -> Channels:
    layer, given = site.op, site.along(site.channel_axis())
    if layer.groups == 1:
        return _mixing(site, layer.kernel, given, (-2, -1), "filters")
    if layer.groups == len(given):
        made = np.repeat(given, layer.filters // layer.groups)
        site.resize(filters=made, groups=given)
    else:
        # Groups must stay equal, so the same place goes from each.
        by_group = given.reshape(layer.groups, -1)
        site.trace.tie(by_group[0], by_group)
        site.cut(layer.kernel, -2, by_group[0], summed=True)
        made = np.tile(site.produce(layer.filters // layer.groups), layer.groups)
        site.resize(filters=made)
    site.cut(layer.kernel, -1, made)
    return _finish(site, made)


def transposed(site: Site) -> Channels:
    return _mixing(site, site.op.kernel, site.along(site.channel_axis()), (-1, -2), "filters")


def depthwise(site: Site) -> Channels:
    given = site.along(site.channel_axis())
    site.cut(site.op.kernel, -2, given)
    return _finish(site, np.repeat(given, site.op.depth_multiplier))


def separable(site: Site) -> Channels:
    layer, given = site.op, site.along(site.channel_axis())
    site.cut(layer.depthwise_kernel, -2, given)
    middle = np.repeat(given, layer.depth_multiplier)
    return _mixing(site, layer.pointwise_kernel, middle, (-2, -1), "filters")


def embedding(site: Site) -> Channels:
    made = site.produce(site.op.output_dim)
    site.cut(site.op.embeddings, 1, made)
    site.resize(output_dim=made)
    return site.output(-1, made)


def recurrent(site: Site) -> None:
    """Let a recurrent layer lose inputs. Its own state stays whole."""
    layer, given = site.op, site.along(-1)
    both = hasattr(layer, "forward_layer")
    for runner in (layer.forward_layer, layer.backward_layer) if both else (layer,):
        if type(runner).__name__ not in _RECURRENT:
            raise UnsupportedError("Kerf doesn't know the layer that it wraps")
        site.cut(runner.cell.kernel, 0, given, summed=True)


def attention(site: Site) -> Channels:
    layer = site.op
    given = {**dict(zip(("query", "value", "key"), site.args, strict=False)), **site.kwargs}
    if given.get("key") is None:
        given["key"] = given["value"]
    read = {n: site.along(-1, site.position(given[n])) for n in ("query", "key", "value")}
    parts = attention_parts(layer)
    last = parts["output"]
    if len(last.kernel.shape) != 3:
        raise UnsupportedError("its output has several feature axes")
    if hasattr(layer, "num_query_heads"):
        # A key-and-value head goes with the query heads that share it; a lone one stays.
        shared = site.produce(layer.num_key_value_heads, "/heads")
        heads = np.repeat(shared, layer.num_query_heads // len(shared))
        heads = site.produce(len(heads), "/heads") if len(shared) == 1 else heads
        made = read["query"]
        site.resize(num_query_heads=heads, num_key_value_heads=shared)
    else:
        shared = heads = site.produce(layer.num_heads, "/heads")
        made = site.produce(last.kernel.shape[-1])
        site.edit(lambda k: Edit({"num_heads": count(k, heads), "output_shape": (count(k, made),)}))
    for name, source, own in (
        ("query", "query", heads),
        ("gate", "query", heads),
        ("key", "key", shared),
        ("value", "value", shared),
    ):
        if (part := parts.get(name)) is not None:
            site.cut(part.kernel, 0, read[source], summed=True)
            site.cut(part.kernel, 1, own)
            site.cut(part.bias, 0, own)
    site.cut(last.kernel, 0, heads, summed=True)
    site.cut(last.kernel, 2, made)
    site.cut(last.bias, 0, made)
    mask = given.get("attention_mask")
    if len(site.step.outputs) > 1 or len(getattr(mask, "shape", ())) > len(site.output_shape):
        site.trace.pin(heads, f"{site.step.path} returns its scores, or has a mask for each head")
    site.trace.heads[site.step.path] = heads
    return site.output(-1, made)


def _norm(site: Site, across_channels: bool) -> Channels | None:
    """Cut a normalisation whose weights have one axis for each of `layer.axis`."""
    layer, found = site.op, site.peek()
    if found is None:
        return None
    axes = sorted(np.atleast_1d(layer.axis) % len(site.shape()))
    if getattr(layer, "rms_scaling", False) or (across_channels and found.axis not in axes):
        raise UnsupportedError("Kerf doesn't know this form of it")
    if found.axis in axes:
        for weight in own_weights(layer).values():
            site.cut(weight, axes.index(found.axis), found.numbers)
    if across_channels:
        site.trace.norms[site.step.path] = found
    return site.take()


def group_norm(site: Site) -> Channels | None:
    layer = site.op
    numbers = site.along(layer.axis)
    for weight in own_weights(layer).values():
        site.cut(weight, 0, numbers)
    if layer.groups in (-1, len(numbers)):
        site.resize(groups=numbers)
    else:
        by_group = numbers.reshape(layer.groups, -1)
        site.trace.tie(by_group[0], by_group)
        site.trace.norms[site.step.path] = site.output(layer.axis, numbers)
    return site.output(layer.axis, numbers)


def prelu(site: Site) -> Channels | None:
    found = site.take()
    if found is not None and site.op.alpha.shape[found.axis - 1] > 1:
        site.cut(site.op.alpha, found.axis - 1, found.numbers)
    return found


def layer_scale(site: Site) -> Channels:
    numbers = site.along(-1)
    site.cut(site.op.gamma, 0, numbers)
    site.resize(projection_dim=numbers)
    return site.output(-1, numbers)


_RECURRENT = ("SimpleRNN", "GRU", "LSTM")
RULES: dict[str, Rule] = {
    "Dense": dense,
    "EinsumDense": einsum_dense,
    **{f"Conv{rank}D": convolution for rank in (1, 2, 3)},
    **{f"Conv{rank}DTranspose": transposed for rank in (1, 2, 3)},
    **{f"DepthwiseConv{rank}D": depthwise for rank in (1, 2)},
    **{f"SeparableConv{rank}D": separable for rank in (1, 2)},
    "Embedding": embedding,
    **dict.fromkeys((*_RECURRENT, "Bidirectional"), recurrent),
    **dict.fromkeys(("MultiHeadAttention", "GroupedQueryAttention"), attention),
    "BatchNormalization": lambda site: _norm(site, across_channels=False),
    **dict.fromkeys(
        ("LayerNormalization", "RMSNormalization", "UnitNormalization"),
        lambda site: _norm(site, across_channels=True),
    ),
    "GroupNormalization": group_norm,
    "PReLU": prelu,
    "LayerScale": layer_scale,
}
