"""Lookups and encodings of categories are traced with LiteRT's builtin ops.

LiteRT's tables map only text to integers, and it has no op that counts them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from keras import layers

from kerf.nets.kernels import is_stock
from kerf.nets.net import Net
from kerf.nets.tree import Hook, hooked, overridden
from kerf.nets.vocabularies import LOOKUPS

ABSENT = -1
"""This id counts for nothing in an encoding."""


def builtin_lookups(net: Net) -> AbstractContextManager[None]:
    hooks: list[tuple[Any, Hook]] = []
    for layer in net.layers.values():
        if is_stock(layer, *LOOKUPS):
            hooks.append((layer, partial(_looked_up, layer)))
        elif is_stock(layer, layers.Discretization):
            hooks.append((layer, partial(_binned, layer)))
        elif is_stock(layer, layers.CategoryEncoding):
            hooks.append((layer, partial(_categories, layer)))
    return hooked(hooks)


class SortedTable:
    """This stands in for a table of integers, by a binary search whose steps are unrolled."""

    def __init__(self, table: Any) -> None:
        with tf.init_scope():
            keys, values = (part.numpy() for part in table.export())
            unknown = np.setdiff1d(np.arange(len(keys) + 1), keys)[0]
            self._default = table.lookup(tf.constant(unknown, tf.int64)).numpy()
        order = np.argsort(keys)
        self._keys, self._values = keys[order], values[order]

    def lookup(self, given: Any) -> Any:
        keys, flat, count = tf.constant(self._keys), tf.reshape(given, [-1]), len(self._keys)
        places = tf.zeros_like(flat, tf.int32)
        while count > 1:  # The last key that is no larger lies among `count` from `places` on.
            further = places + count // 2
            places = tf.where(tf.gather(keys, further) <= flat, further, places)
            count -= count // 2
        values = tf.gather(self._values, places)
        found = tf.where(tf.gather(keys, places) == flat, values, self._default)
        return _shaped_like(found, given)


def _looked_up(layer: Any, call: Callable[..., Any], inputs: Any) -> Any:
    changes: list[tuple[Any, str, Any]] = []
    if isinstance(layer, layers.IntegerLookup):
        changes.append((layer, "lookup_table", SortedTable(layer.lookup_table)))
    if is_strict := not (layer.num_oov_indices or layer.invert):
        changes.append((layer, "num_oov_indices", 1))  # This leaves out Keras's assertion.
    with overridden(changes):
        ids = ids_of(layer, call, inputs)
    if is_strict:  # No builtin op asserts, but an index out of range fails the call too.
        unknown = tf.cast((ids == ABSENT) & ~_is_masked(layer, inputs), tf.int32)
        ids += tf.gather(tf.constant([0, 1], ids.dtype), 2 * unknown)
    return encoded_by(layer, ids)


def ids_of(layer: Any, call: Callable[..., Any], inputs: Any) -> Any:
    """Return the ids that a layer of categories would encode."""
    if layer.output_mode == "int":
        return call(inputs)
    masks = getattr(layer, "mask_token", None) is not None
    with overridden([(layer, "output_mode", "int"), *[(layer, "mask_token", None)] * masks]):
        ids = call(inputs)
    return tf.where(_is_masked(layer, inputs), tf.cast(ABSENT, ids.dtype), ids) if masks else ids


def _is_masked(layer: Any, inputs: Any) -> Any:
    return tf.constant(False) if layer.mask_token is None else inputs == layer.mask_token


def _binned(layer: Any, call: Callable[..., Any], inputs: Any) -> Any:
    return encoded_by(layer, ids_of(layer, call, inputs))


def _categories(layer: Any, _: Any, inputs: Any, count_weights: Any = None) -> Any:
    return encoded_by(layer, tf.convert_to_tensor(inputs), count_weights)


def encoded_by(layer: Any, ids: Any, weights: Any = None) -> Any:
    """Return what a layer of categories gives for these ids, under its `output_mode`."""
    mode, (depth, dtype) = layer.output_mode, _depth_and_type(layer)
    if mode == "int":
        return tf.cast(ids, dtype)
    ids = tf.cast(ids, tf.int32)
    if mode == "one_hot":
        ids = tf.squeeze(ids, -1) if len(ids.shape) > 1 and ids.shape[-1] == 1 else ids
        return tf.cast(tf.one_hot(ids, depth), dtype)
    if len(ids.shape) == 2:
        counts = _counts(ids, depth, weights)
    else:  # Keras counts over this axis too.
        each = tf.one_hot(ids, depth)
        each = each if weights is None else each * tf.cast(weights, tf.float32)[..., None]
        counts = tf.reduce_sum(each, min(len(ids.shape) - 1, 1))
    if mode == "tf_idf":
        with tf.init_scope():
            factors = np.asarray(layer.idf_weights, np.float32)
        return counts * factors
    return tf.cast(tf.minimum(counts, 1.0) if mode == "multi_hot" else counts, dtype)


def _counts(ids: Any, depth: int, weights: Any) -> Any:
    """Scattering takes a row of `depth` for each sample, where one-hot would for each id."""
    counted, batch = (ids >= 0) & (ids < depth), tf.shape(ids)[0]
    places = tf.range(batch)[:, None] * depth + tf.where(counted, ids, 0)
    amounts = tf.cast(counted, tf.float32)
    amounts = amounts if weights is None else amounts * tf.cast(weights, tf.float32)
    flat = tf.scatter_nd(tf.reshape(places, [-1, 1]), tf.reshape(amounts, [-1]), [batch * depth])
    return tf.reshape(flat, [-1, depth])


def _depth_and_type(layer: Any) -> tuple[int, Any]:
    if isinstance(layer, LOOKUPS):
        with tf.init_scope():
            return layer.max_tokens if layer.pad_to_max_tokens else layer.vocabulary_size(), "int64"
    if isinstance(layer, layers.Discretization):
        return len(layer.bin_boundaries) + 1, layer.output_dtype
    if isinstance(layer, layers.CategoryEncoding):
        return layer.num_tokens, layer.dtype
    return layer.num_bins, layer.dtype


def _shaped_like(values: Any, like: Any) -> Any:
    sizes = like.shape.as_list()
    shape = [size or -1 for size in sizes] if sizes.count(None) < 2 else tf.shape(like)
    return tf.reshape(values, shape)
