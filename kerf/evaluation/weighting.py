"""Masks, ignored labels and weights say how much each answer of a batch counts."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf


class Weights(NamedTuple):
    """Each tensor has some leading axes of the output, and None stands for ones."""

    counted: Any = None
    """This is 0 for padding and for ignored labels, and otherwise 1."""
    factors: Any = None

    def within(self, mask: Any) -> "Weights":
        return self._replace(counted=_product(self.counted, mask))

    def times(self, factors: Any) -> "Weights":
        return self._replace(factors=_product(self.factors, factors))

    @property
    def combined(self) -> Any:
        return _product(self.counted, self.factors)

    def rows(self, rows: slice) -> "Weights":
        return Weights(*(None if part is None else part[rows] for part in self))

    def sums(self, values: Any) -> tuple[Any, Any, Any]:
        """Return the weighted sum of the values, the sum of the weights, and the count."""
        counted = over(self.counted, values, tf.reduce_max)
        weights = counted * over(self.factors, values)
        total = tf.reduce_sum(tf.math.multiply_no_nan(values, weights))
        return total, tf.reduce_sum(weights), tf.reduce_sum(counted)

    def mean(self, values: Any) -> Any:
        """Divide by the count and not by the weights, as a Keras loss does."""
        if self.counted is None and self.factors is None:
            return tf.reduce_mean(values)
        total, _, count = self.sums(values)
        return tf.math.divide_no_nan(total, count)


def over(weights: Any, values: Any, reduce: Any = tf.reduce_mean) -> Any:
    """Return the weights in the shape of the values."""
    if weights is None:
        return tf.ones(tf.shape(values))
    rank = len(values.shape)
    if len(weights.shape) > rank:
        weights = reduce(weights, list(range(rank, len(weights.shape))))
    return tf.broadcast_to(_with_rank(weights, rank), tf.shape(values))


def _product(first: Any, second: Any) -> Any:
    given = [tf.cast(each, tf.float32) for each in (first, second) if each is not None]
    if len(given) < 2:
        return given[0] if given else None
    rank = max(len(each.shape) for each in given)
    return _with_rank(given[0], rank) * _with_rank(given[1], rank)


def _with_rank(tensor: Any, rank: int) -> Any:
    return tensor[(..., *[None] * (rank - len(tensor.shape)))]


class _MaskReader(keras.Layer):
    """Being called as a layer is the one public way to get a tensor's mask."""

    def call(self, output: Any, mask: Any = None) -> list[Any]:
        return [] if mask is None else [mask]

    def compute_mask(self, output: Any, mask: Any) -> None:
        return None


def mask_of(output: Any) -> Any:
    """Return the Keras mask on the positions of a model's output, or None."""
    if len(output.shape) < 3:
        return None
    for mask in _MaskReader(name="mask_reader", autocast=False)(output):
        if output.shape[: len(mask.shape)].is_compatible_with(mask.shape):
            return mask
    return None
