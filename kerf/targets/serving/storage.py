"""Each weight is stored compactly, with the ops that expand it when the model is loaded."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kerf.core.quantized import Integers
from kerf.targets.serving.layouts import best_layout
from kerf.utils.arrays import Array

Parts = Mapping[str, Any]


class Stored(NamedTuple):
    parts: Mapping[str, Array]
    """These arrays go into the checkpoint."""
    expand: Callable[[Parts], Any]
    """This makes the weight from those arrays, once they are tensors."""

    def then(self, change: Callable[[Any], Any]) -> "Stored":
        return Stored(self.parts, lambda parts: change(self.expand(parts)))


def plain(values: Array) -> Stored:
    return Stored({"values": values}, lambda parts: parts["values"])


def compact(values: Array) -> Stored:
    """Leave out the zeros of floats and integers, and the unused bits of integers, if it pays."""
    if values.dtype not in (np.float32, np.int8):
        return plain(values)
    flat, layout = values.ravel(), best_layout(values, values.size)
    if not layout.masked and not layout.width:
        return plain(values)
    kept = flat[flat != 0] if layout.masked else flat
    stored = _coded(kept, layout.width) if layout.width else plain(kept)
    if not layout.masked:
        return stored.then(partial(tf.reshape, shape=values.shape))

    def expand(parts: Parts) -> Any:
        places = tf.where(_unpacked(parts["mask"]))
        size = tf.constant([flat.size], tf.int64)
        return tf.reshape(tf.scatter_nd(places, stored.expand(parts), size), values.shape)

    return Stored({**stored.parts, "mask": np.packbits(flat != 0)}, expand)


def scaled(form: Integers, shape: tuple[int, ...]) -> Stored:
    """Store a quantized weight of this shape as its integers and scales."""
    integers = compact(form.values)

    def expand(parts: Parts) -> Any:
        floats = tf.cast(integers.expand(parts), tf.float32) * parts["scales"]
        return floats if floats.shape == shape else tf.reshape(floats, shape)

    return Stored({**integers.parts, "scales": form.scales}, expand)


def _coded(values: Array, width: int) -> Stored:
    """Store each bit of the codes as a plane, so that every width is unpacked in the same way."""
    table = np.unique(values)
    codes = np.searchsorted(table, values).astype(np.uint8)
    planes = np.stack([np.packbits(codes >> bit & 1) for bit in range(width)])

    def expand(parts: Parts) -> Any:
        codes = tf.cast(_unpacked(parts["planes"], width), tf.int32)
        return tf.gather(parts["table"], tf.slice(codes, [0], [len(values)]))

    return Stored({"table": table, "planes": planes}, expand)


def _unpacked(packed: Any, planes: int | None = None) -> Any:
    """Undo `np.packbits`. Several planes are joined into codes, the first as the lowest bit.

    One product sets eight copies of a byte nine bits apart, which leaves each of its bits at the
    top of a byte of its own. That is several times as fast as a shift for each bit.
    """
    words = tf.cast(packed, tf.uint64) * np.uint64(0x8040201008040201)
    words = tf.bitwise.bitwise_and(words, np.uint64(0x8080808080808080))
    if planes:
        shifts = 7 - np.arange(planes, dtype=np.uint64)[:, None]
        words = tf.reduce_sum(tf.bitwise.right_shift(words, shifts), 0)
    return tf.reshape(tf.bitcast(words, tf.uint8), [-1])
