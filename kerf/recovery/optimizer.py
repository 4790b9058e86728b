"""Recovery uses Muon on the kernels where it is cheap, and Adam on everything else."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from kerf.recovery.constraint import stored, untracked

_BETA_1 = 0.9
_BETA_2 = 0.99  # The usual 0.999 would average over most of a short run.
_WARM_UP = 0.05
"""The rate rises over this share of the steps, while the optimizer's averages are still noisy."""
_UNSCHEDULED = 0.2
"""This share of the peak rates holds past the end of a schedule, and while it has no length."""


class Rate(NamedTuple):
    peak: float
    """Steps are sized so that this is roughly how far a weight moves, under either rule."""
    muon: bool = False
    scales: Any = None
    """The weight is trained as `weight / scales` would be."""


def schedule(step: Any, steps: Any) -> Any:
    """Return the share of the peak rates at a step, from 1. It rises linearly, then falls to 0."""
    rising = step / tf.maximum(_WARM_UP * steps, 1.0)
    falling = (steps - step + 1) / tf.maximum((1 - _WARM_UP) * steps, 1.0)
    return tf.where(step <= steps, tf.minimum(tf.minimum(rising, falling), 1.0), _UNSCHEDULED)


@stored
class Optimizer(keras.optimizers.Optimizer):
    """The kernels of trained models differ in scale a hundredfold, so each has a rate of its own.

    `rates` has one for each of a prepared model's `weights`. `learning_rate` multiplies them all.
    """

    def __init__(self, rates: Sequence[Any], learning_rate: float = 1.0, **options: Any) -> None:
        super().__init__(learning_rate, **options)
        untracked(self, _rates=[Rate(*each) for each in rates])

    def follow(self, model: Any) -> None:
        """Take the weights that the rates are for, and the place in the schedule, from a model."""
        keys, counters = map(self._var_key, model.weights), (model.step, model.steps)
        untracked(self, _by_weight=dict(zip(keys, self._rates, strict=True)))
        untracked(self, share=lambda: schedule(*map(tf.convert_to_tensor, counters)))

    def build(self, variables: Sequence[Any]) -> None:
        if not self.built:
            super().build(variables)
            add = self.add_variable_from_reference
            self._means = [add(each, "mean") for each in variables]
            self._squares = [None if self._rate(x).muon else add(x, "square") for x in variables]

    def _rate(self, variable: Any) -> Rate:
        return self._by_weight[self._var_key(variable)]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index, (peak, _, scales) = self._get_variable_index(variable), self._rate(variable)
        mean, square = self._means[index], self._squares[index]
        gradient = tf.convert_to_tensor(gradient)
        scales = None if scales is None else tf.constant(scales, gradient.dtype)
        gradient = gradient if scales is None else gradient * scales
        self.assign(mean, average := _BETA_1 * mean + (1 - _BETA_1) * gradient)
        if square is None:
            direction = orthogonalised(_BETA_1 * average + (1 - _BETA_1) * gradient)
        else:
            self.assign(square, power := _BETA_2 * square + (1 - _BETA_2) * tf.square(gradient))
            step = tf.cast(self.iterations + 1, gradient.dtype)
            correction = tf.sqrt(1 - _BETA_2**step) / (1 - _BETA_1**step)
            direction = correction * average / (tf.sqrt(power) + 1e-9)
        rate = tf.cast(peak * learning_rate * self.share(), gradient.dtype)
        self.assign_sub(variable, rate * (direction if scales is None else direction * scales))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rates": [list(each) for each in self._rates]}


def orthogonalised(update: Any) -> Any:
    """Return the update with all singular values near one size (Muon; Jordan et al., 2024).

    Five Newton-Schulz steps X <- aX + (bA + cA^2)X, with A = X X^T. The result has the root mean
    square of a typical Adam step, 0.25.
    """
    x = tf.reshape(update, (-1, update.shape[-1]))
    tall = x.shape[0] > x.shape[1]
    x = tf.transpose(x) if tall else x
    x /= tf.norm(x) + 1e-20
    for _ in range(5):
        a = tf.matmul(x, x, transpose_b=True)
        x = 3.4445 * x + tf.matmul(-4.7750 * a + 2.0315 * tf.matmul(a, a), x)
    x *= 0.25 * math.sqrt(x.shape[1])
    return tf.reshape(tf.transpose(x) if tall else x, update.shape)
