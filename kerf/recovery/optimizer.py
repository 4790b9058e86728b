"""Recovery uses Muon on the kernels where it is cheap, and Adam on everything else."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_BETA_1 = 0.9
_BETA_2 = 0.99  # The usual 0.999 would average over most of a short run.


class Optimizer:
    """Steps are sized so that `rate` is roughly how far a weight moves, under either rule.

    Keras's optimizers have one rate for all weights. The kernels of trained models differ in scale
    a hundredfold, so here `rates` gives each weight its own.
    """

    def __init__(
        self,
        weights: Sequence[Any],
        rates: Sequence[float],
        orthogonal: Mapping[int, bool],
        scales: Mapping[int, Any],
    ) -> None:
        """A weight that has a scale is trained as `weight / scale` would be."""
        self._scales = [scales.get(index) for index in range(len(weights))]
        self._weights = weights
        self._rates = rates
        self._means = [tf.Variable(tf.zeros_like(weight), trainable=False) for weight in weights]
        self._squares = [
            None if orthogonal.get(index) else tf.Variable(tf.zeros_like(weight), trainable=False)
            for index, weight in enumerate(weights)
        ]

    def state(self) -> list[Any]:
        return [*self._means, *(square for square in self._squares if square is not None)]

    def apply(self, gradients: Sequence[Any], step: Any, factor: Any) -> None:
        """Take a step. `step` counts from 1, and `factor` is the share of the peak rates."""
        correction = tf.sqrt(1 - _BETA_2**step) / (1 - _BETA_1**step)
        states = (self._rates, self._scales, self._means, self._squares)
        for weight, gradient, rate, scale, mean, square in zip(
            self._weights, gradients, *states, strict=True
        ):
            if gradient is None:
                continue
            gradient = tf.convert_to_tensor(gradient)
            gradient = gradient if scale is None else gradient * scale
            average = mean.assign(_BETA_1 * mean + (1 - _BETA_1) * gradient)
            if square is None:
                direction = orthogonalised(_BETA_1 * average + (1 - _BETA_1) * gradient)
            else:
                power = square.assign(_BETA_2 * square + (1 - _BETA_2) * tf.square(gradient))
                direction = tf.cast(correction, weight.dtype) * average / (tf.sqrt(power) + 1e-9)
            direction = direction if scale is None else direction * scale
            weight.assign_sub(tf.cast(rate * factor, weight.dtype) * direction)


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
    x *= 0.25 * np.sqrt(x.shape[1])
    return tf.reshape(tf.transpose(x) if tall else x, update.shape)
