"""These two layers are all that knows of a token's position. Neither has weights."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

MASKED = -1e30


@keras.saving.register_keras_serializable("kerf")
class Positions(keras.layers.Layer):
    def call(self, tokens: Any) -> Any:
        return tf.cumsum(tf.ones_like(tokens, tf.int32), axis=-1, exclusive=True)


@keras.saving.register_keras_serializable("kerf")
class CausalAttention(keras.layers.Layer):
    """It takes (batch, tokens, heads, width). Query heads share each key head in equal runs.

    Args:
        scale: The factor on the scores.
        frequencies: Those of the rotary embedding, which pairs the two halves of a head.
        window: A token sees this many, itself included, or else all before it.
        soft_cap: The scores are squashed to within this.
    """

    def __init__(
        self,
        scale: float,
        frequencies: Sequence[float] = (),
        window: int | None = None,
        soft_cap: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.scale, self.window, self.soft_cap = scale, window, soft_cap
        self.frequencies = np.array(frequencies, np.float32)

    def get_config(self) -> dict[str, Any]:
        own = {"scale": self.scale, "window": self.window, "soft_cap": self.soft_cap}
        return super().get_config() | own | {"frequencies": self.frequencies.tolist()}

    def compute_output_spec(self, query: Any, key: Any, value: Any, real: Any) -> Any:
        return keras.KerasTensor(query.shape, query.dtype)

    def call(self, query: Any, key: Any, value: Any, real: Any) -> Any:
        """A backward pass computes the scores again, as holding them takes much of its memory."""
        return tf.recompute_grad(lambda q, k, v: self._attended(q, k, v, real))(query, key, value)

    def _attended(self, query: Any, key: Any, value: Any, real: Any) -> Any:
        (heads, width), shared = query.shape[2:], key.shape[2]
        places = tf.range(tf.shape(query)[1])
        if self.frequencies.size:
            angles = tf.cast(places, tf.float32)[:, None, None] * np.tile(self.frequencies, 2)
            query, key = (_rotated(x, angles) for x in (query, key))
        sizes = tf.unstack(tf.shape(query)[:2])
        query = tf.reshape(query * self.scale, [*sizes, shared, heads // shared, width])
        scores = tf.cast(tf.einsum("btkgh,bskh->bkgts", query, key), tf.float32)
        if self.soft_cap:
            scores = self.soft_cap * tf.tanh(scores / self.soft_cap)
        behind = places[:, None] - places
        seen = (behind >= 0) & (behind < (self.window or 2**30))
        seen &= tf.cast(real, tf.bool)[:, None, None, None]
        weights = tf.cast(tf.nn.softmax(scores + tf.where(seen, 0.0, MASKED)), value.dtype)
        return tf.reshape(tf.einsum("bkgts,bskh->btkgh", weights, value), [*sizes, heads, width])


def _rotated(x: Any, angles: Any) -> Any:
    first, second = tf.split(x, 2, -1)
    cosines, sines = (tf.cast(each(angles), x.dtype) for each in (tf.cos, tf.sin))
    return x * cosines + tf.concat([-second, first], -1) * sines
