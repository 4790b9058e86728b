"""The perceptron behind the actor and the critic, and the soft update of their targets."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def initial_weights(sizes: Sequence[int], rng: np.random.Generator) -> list[Any]:
    """Kernels and biases. Columns have norm 1; those of the output layer start small."""
    weights = []
    for index, (inputs, outputs) in enumerate(pairwise(sizes), start=2):
        kernel = rng.normal(size=(inputs, outputs))
        kernel *= (0.01 if index == len(sizes) else 1.0) / np.linalg.norm(kernel, axis=0)
        weights += [kernel, np.zeros(outputs)]
    return [keras.Variable(weight.astype(np.float32)) for weight in weights]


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


def soft_update(targets: Sequence[Any], sources: Sequence[Any], tau: float) -> None:
    """target <- (1 - tau) * target + tau * source."""
    if not 0 <= tau <= 1:
        raise ValueError(f"tau must lie in [0, 1]; got {tau}.")
    ours, theirs = ([tuple(w.shape) for w in weights] for weights in (targets, sources))
    if ours != theirs:
        raise ValueError(f"The target's shapes {ours} differ from the source's {theirs}.")
    for target, source in zip(targets, sources, strict=True):
        target.assign_sub(tau * (target - source))
