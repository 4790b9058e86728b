"""The actor and the critic are perceptrons, and their targets follow them softly."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.utils.arrays import Array


def initial_weights(sizes: Sequence[int], rng: np.random.Generator) -> list[Any]:
    """Return kernels and biases. Columns have norm 1; those of the output layer start small."""
    weights = []
    for index, (inputs, outputs) in enumerate(pairwise(sizes), start=2):
        kernel = rng.normal(size=(inputs, outputs))
        kernel *= (0.01 if index == len(sizes) else 1.0) / np.linalg.norm(kernel, axis=0)
        weights += [kernel, np.zeros(outputs)]
    return [tf.Variable(weight.astype(np.float32)) for weight in weights]


def perceptron(
    weights: Sequence[Any], x: Any, normalise: bool, dropout: float = 0.0, seed: Any = None
) -> Any:
    for index in range(0, len(weights) - 2, 2):
        x = tf.matmul(x, weights[index]) + weights[index + 1]
        if normalise:
            x -= tf.reduce_mean(x, axis=-1, keepdims=True)
            x *= tf.math.rsqrt(tf.reduce_mean(tf.square(x), axis=-1, keepdims=True) + 1e-6)
        x = tf.nn.relu(x)
        if dropout and seed is not None:
            x = tf.nn.experimental.stateless_dropout(x, dropout, seed + index)
    return tf.matmul(x, weights[-2]) + weights[-1]


def squashed_output(weights: Sequence[Array], x: Array, normalise: bool) -> Array:
    """Return the sigmoid of `perceptron`, in NumPy, where a call for one unit costs far less."""
    for index in range(0, len(weights) - 2, 2):
        x = x @ weights[index] + weights[index + 1]
        if normalise:
            x -= x.mean(axis=-1, keepdims=True)
            x /= np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + 1e-6)
        x = np.maximum(x, 0)
    return (1 + np.tanh((x @ weights[-2] + weights[-1]) / 2)) / 2


class Adam:
    """This takes one fused op for each weight. Keras's dozen would be most of so small a step."""

    def __init__(self, weights: Sequence[Any], rate: float) -> None:
        self.weights, self._rate = weights, rate
        self._moments = [[tf.Variable(tf.zeros_like(w)) for _ in range(2)] for w in weights]
        self._steps = tf.Variable(0.0)

    def apply(self, gradients: Sequence[Any]) -> None:
        step = self._steps.assign_add(1.0)
        shared = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-7, "lr": self._rate}
        shared |= {"beta1_power": 0.9**step, "beta2_power": 0.999**step}
        for weight, (m, v), gradient in zip(self.weights, self._moments, gradients, strict=True):
            tf.raw_ops.ResourceApplyAdam(
                var=weight.handle, m=m.handle, v=v.handle, grad=gradient, **shared
            )


def soft_update(targets: Sequence[Any], sources: Sequence[Any], tau: float) -> None:
    """Set each target to (1 - tau) * target + tau * source."""
    if not 0 <= tau <= 1:
        raise ValueError(f"tau must lie in [0, 1]; got {tau}.")
    ours, theirs = ([tuple(w.shape) for w in weights] for weights in (targets, sources))
    if ours != theirs:
        raise ValueError(f"The target's shapes {ours} differ from the source's {theirs}.")
    for target, source in zip(targets, sources, strict=True):
        target.assign_sub(tau * (target - source))
