"""One block's weights, scales and activation ranges are trained by Adam, under its constraints."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerf.evaluation.job import Job
from kerf.nets.blocks import Block, is_language_model
from kerf.nets.kernels import Kernel, find_kernels
from kerf.nets.linear import following_norm, linear_step
from kerf.nets.net import Net
from kerf.recovery.compressed import Compressed
from kerf.recovery.constraint import ActivationRange, Constraint, constrained
from kerf.recovery.levels import Codebook, Grid
from kerf.recovery.optimizer import schedule
from kerf.utils.arrays import Array

_RATE, _FEWEST_INPUTS = 0.15, 50
"""A weight's peak step is this share of its channel's usual one, over the root of the inputs.

The inputs of a trained layer move together, so the steps on a channel's weights add up.
"""
_VECTOR_RATE = 0.01
"""A bias, or a weight of a BatchNorm, moves by this share of its layer's usual one."""
_GAIN_RATE = 0.002
"""The gain of an RMS norm moves by this share of itself."""
_BETA_1, _BETA_2 = 0.9, 0.99


class BlockTrainer:
    def __init__(
        self, job: Job, start: Compressed, ranges: Mapping[str, ActivationRange], block: Block
    ) -> None:
        net, inside, rates = start.net, block.layers, dict[int, tuple[Any, Any]]()
        self._net, self._block, self._chains = net, block, list[tuple[Any, Any]]()
        learned = [each for path, each in ranges.items() if id(net.layers[path]) in inside]
        # A tied embedding is the head too, which no block sees.
        for kernel in (
            k for k in find_kernels(net)[0] if id(k.source) in inside and not k.by_token
        ):
            if chain := start.constraints.get(kernel.path, ()):
                self._chains.append((kernel.variable, chain))
            if kernel.layer_path in job.left_alone or kernel.variable.constraint:
                continue
            if not is_rounded(chain):
                rates[id(kernel.variable)] = kernel.variable, _rates(kernel)
            step = linear_step(net, kernel)
            norm = following_norm(net, step) if step else None
            of_norm = (norm.operation.gamma, norm.operation.beta) if norm else ()
            for vector in (
                x for x in (kernel.bias, *of_norm) if x is not None and not x.constraint
            ):
                usual = float(np.abs(vector.numpy()).mean())
                rates[id(vector)] = vector, _VECTOR_RATE * (usual + 0.02)
            learned += chain
        for path, layer in net.layers.items():
            is_free = id(layer) in inside and path not in job.left_alone
            if is_free and isinstance(layer, keras.layers.RMSNormalization):
                rates[id(layer.scale)] = layer.scale, _GAIN_RATE * np.abs(layer.scale.numpy())
        rates |= {id(w): (w, each.rate) for each in learned for w in each.trainable_weights}
        self.variables = [variable.value for variable, _ in rates.values()]
        self._rates = [rate for _, rate in rates.values()]

    def __call__(self, given: Sequence[Any]) -> list[Any]:
        pairs = [(w, constrained(tf.convert_to_tensor(w), chain)) for w, chain in self._chains]
        return self._block(given, pairs)

    def state(self) -> list[Array]:
        return [variable.numpy() for variable in self.variables]

    def restore(self, state: Sequence[Array]) -> None:
        for variable, values in zip(self.variables, state, strict=True):
            variable.assign(values)

    def fit(
        self, loss: Callable[..., Any], sizes: Array, batches: Iterable[tuple[Any, Any]], steps: int
    ) -> list[Array]:
        """Each term of the loss counts relative to its size at the start. Return the new state."""
        moments = [[tf.Variable(tf.zeros_like(x)) for x in self.variables] for _ in range(2)]

        def step(number: Any, given: Any, wanted: Any) -> None:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(self.variables)
                total = tf.reduce_sum(loss(self(widened(given)), wanted) / (sizes + 1e-12))
            gradients = tape.gradient(total, self.variables, unconnected_gradients="zero")
            share = schedule(number, float(steps)) * tf.sqrt(1 - _BETA_2**number)
            share /= 1 - _BETA_1**number
            for variable, rate, gradient, mean, square in zip(
                self.variables,
                self._rates,
                map(tf.convert_to_tensor, gradients),
                *moments,
                strict=True,
            ):
                average = mean.assign(_BETA_1 * mean + (1 - _BETA_1) * gradient)
                power = square.assign(_BETA_2 * square + (1 - _BETA_2) * tf.square(gradient))
                variable.assign_sub(share * rate * average / (tf.sqrt(power) + 1e-12))

        traced = traced_once(step, self._net)
        for number, batch in enumerate(batches, 1):
            traced(tf.constant(number, tf.float32), *batch)
        return self.state()


def traced_once(function: Callable[..., Any], net: Net) -> Callable[..., Any]:
    """The function is traced for batches of any size, and for texts of any length."""
    free, traced = 1 + is_language_model(net), list[Any]()

    def spec(x: Any) -> Any:
        return tf.TensorSpec([None if i < free else n for i, n in enumerate(x.shape)], x.dtype)

    def call(*given: Any) -> Any:
        if not traced:
            specs = tf.nest.map_structure(spec, given)
            traced.append(tf.function(function, input_signature=specs, autograph=False))
        return traced[0](*given)

    return call


def widened(given: Sequence[Any]) -> list[Any]:
    return [tf.cast(x, tf.float32) if x.dtype == tf.bfloat16 else x for x in given]


def is_rounded(chain: Sequence[Constraint]) -> bool:
    """Such a kernel keeps its integers, and only the scales or the codebook behind them are fitted.

    GPTQ chose the integers together. A gradient moves each alone, and leaves more error.
    """
    return any(isinstance(each, Grid | Codebook) for each in chain)


def _rates(kernel: Kernel) -> Any:
    matrix = kernel.matrix()
    inputs = np.maximum(np.count_nonzero(matrix, 1, keepdims=True), 1)
    usual = np.sqrt(np.square(matrix).sum(1, keepdims=True) / inputs)
    rates = _RATE * usual / np.sqrt(np.maximum(inputs, _FEWEST_INPUTS))
    return tf.constant(kernel.from_matrix(np.broadcast_to(rates, matrix.shape)), tf.float32)
