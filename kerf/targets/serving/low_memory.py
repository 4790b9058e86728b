"""Quantized weights stay integers in a server's memory, and every call scales them."""

from typing import Any

import tensorflow as tf

from kerf.core.quantized import Integers
from kerf.targets.serving.storage import Stored, compact


class HeldIntegers:
    """This keeps a weight as int8, two values to a byte where they fit."""

    def __init__(self, form: Integers, shape: tuple[int, ...]) -> None:
        self._form, self._shape, self._packed = form, shape, form.fits_nibbles
        self._values = tf.Variable(self._held(form.values), trainable=False)
        self._scales = tf.Variable(form.scales, trainable=False)

    def stored(self) -> dict[int, Stored]:
        """On disk it is as compact as in any other form."""
        return {id(self._values.handle): compact(self._form.values).then(self._held)}

    def _held(self, values: Any) -> Any:
        if not self._packed:
            return values
        even = tf.pad(tf.reshape(values, [-1]), [[0, self._form.values.size % 2]])
        high, low = tf.split(even, 2)
        return high * 16 + (low + 8)

    def __call__(self) -> Any:
        values, form = tf.cast(self._values, tf.float32), self._form
        if self._packed:
            high = tf.floor(values / 16)
            values = tf.concat([high, values - 16 * high - 8], 0)[: form.values.size]
        return tf.reshape(tf.reshape(values, form.values.shape) * self._scales, self._shape)
