"""This module masks channels in place of removing them, so one traced graph serves any plan.

Zeros in the weights that sum over a channel turn it off, whatever BatchNorm offset lies between.
The one thing left is the normalisations whose statistics run across channels.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.nets.channels.coupling import Coupling
from kerf.nets.net import Net
from kerf.nets.tree import Hook
from kerf.utils.arrays import Array


class ChannelMasker:
    """A masker masks channels in a copy of the traced net, which must run under its `hooks`."""

    def __init__(self, coupling: Coupling, net: Net, handled: Container[str] = ()) -> None:
        """Prepare the masks, but for the weights at the `handled` paths, which the caller sets."""
        self._coupling = coupling
        self._weights = {
            path: (net.weights[path], net.weights[path].numpy())
            for path, parts in coupling.slices.items()
            if path not in handled and any(part.summed for part in parts)
        }
        self._masks = []
        self.hooks: list[tuple[Any, Hook]] = []
        for path, found in coupling.trace.norms.items():
            if (layer := net.layers.get(path)) is not None:  # A shared layer has just one path.
                mask = tf.Variable(tf.ones(len(found.numbers)), trainable=False)
                self._masks.append((mask, coupling.label[found.numbers]))
                self.hooks.append((layer, partial(_masked_norm, layer, mask, found.axis)))

    def mask(self, keep: Array) -> None:
        for path, (weight, values) in self._weights.items():
            for part in self._coupling.slices[path]:
                values = values * self._coupling.along(part, keep) if part.summed else values
            weight.assign(values)
        for mask, channels in self._masks:
            mask.assign(keep[channels].astype(np.float32))


def _masked_norm(
    layer: Any, mask: Any, axis: int, call: Callable[..., Any], x: Any, *args: Any, **kwargs: Any
) -> Any:
    """Normalise with statistics that are taken over the kept channels alone."""
    kind, rank, dtype = type(layer).__name__, len(x.shape), x.dtype
    x = tf.cast(x, tf.float32)
    mask = tf.reshape(mask, [-1 if index == axis else 1 for index in range(rank)])
    if kind == "UnitNormalization":
        return call(tf.cast(x * mask, dtype), *args, **kwargs)
    shape = tf.shape(x)
    if kind == "GroupNormalization":
        x = tf.reshape(x, tf.concat([shape[:axis], [layer.groups, -1], shape[axis + 1 :]], 0))
        mask = tf.reshape(mask, [*mask.shape[:axis], layer.groups, -1, *mask.shape[axis + 1 :]])
        spanned = [axis]
        over = [index for index in range(1, rank + 1) if index != axis]
    else:
        over = spanned = sorted((np.atleast_1d(layer.axis) % rank).tolist())

    def mean(values: Any) -> Any:
        return tf.reduce_mean(values * mask, over, keepdims=True) / tf.reduce_mean(mask)

    if kind != "RMSNormalization":
        x -= mean(x)
    x = tf.reshape(x * tf.math.rsqrt(mean(tf.square(x)) + layer.epsilon), shape)
    gain = layer.scale if kind == "RMSNormalization" else layer.gamma
    for weight, apply in ((gain, tf.multiply), (getattr(layer, "beta", None), tf.add)):
        if weight is not None:
            sizes = iter(weight.shape)
            spread = [next(sizes) if index in spanned else 1 for index in range(rank)]
            x = apply(x, tf.reshape(tf.cast(weight.value, tf.float32), spread))
    return tf.cast(x, dtype)
