"""An importance says how much an error in one output of a kernel moves the model's outputs."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.data import Batch
from kerf.evaluation.head import Head
from kerf.evaluation.job import Job
from kerf.evaluation.weighting import over
from kerf.nets.kernels import Kernel
from kerf.nets.net import Net
from kerf.nets.speedups import sped_up
from kerf.utils.arrays import Array, generator

_BATCHES = 8
"""Importances only weigh outputs against each other, so 256 samples are precise enough."""
_HEAVIEST = 4.0
"""A batch with an extreme sample counts for at most this many of the median one."""


def importances(job: Job) -> dict[str, Array]:
    """Estimate the output side of a Kronecker-factored Gauss-Newton matrix, with a mean of 1.

    For a random projection of the model's outputs, E[gradient^2] of a weight is close to
    H_ii * importance_j, so a sum over the inputs i leaves the importance.
    """
    kernels = [kernel for kernel in job.kernels if kernel.source is not None]
    squares: dict[str, list[Array]] = {kernel.path: [] for kernel in kernels}
    for kernel, matrix in _gradients(job, kernels, _BATCHES):
        squares[kernel.path].append(tf.reduce_sum(tf.square(matrix), 1).numpy().astype(float))
    return {path: _pooled(np.array(each)) for path, each in squares.items()}


def damage_by_kernel(
    job: Job, changed: Net, paths: Collection[str], batches: int = 2
) -> dict[str, float]:
    """Estimate, on one scale, what each kernel's change does to the model's outputs.

    To first order it moves a projection by gradient . change, and its columns err independently.
    """
    damages = dict.fromkeys(paths, 0.0)
    for kernel, matrix in _gradients(job, [k for k in job.kernels if k.path in paths], batches):
        change = kernel.layout.to_matrix(changed.weights[kernel.path] - kernel.variable)
        damages[kernel.path] += float(tf.reduce_sum(tf.reduce_sum(matrix * change, 1) ** 2))
    return {path: float(np.nan_to_num(damage)) for path, damage in damages.items()}


def _gradients(job: Job, kernels: Sequence[Kernel], batches: int) -> Iterator[tuple[Kernel, Any]]:
    """Yield, for each batch, each kernel with the gradient of a projection by its matrix."""
    weights = [kernel.variable.value for kernel in kernels]
    size, rng = job.profile.batch_size(32), generator(job.options.seed, "importances")
    samples = job.calibration_samples.select(slice(batches * size))
    with sped_up(job.net, "float32"):
        for batch in islice(samples.batches(size), batches):
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(weights)
                total = projection(job, batch, rng)
            gradients = tape.gradient(total, weights, unconnected_gradients="zero")
            for kernel in kernels:
                gradient = tf.cast(tf.convert_to_tensor(gradients.pop(0)), tf.float32)
                yield kernel, kernel.layout.to_matrix(gradient)


def _pooled(squares: Array) -> Array:
    squares = np.where(np.isfinite(squares), squares, 0)
    sizes = squares.mean(axis=(1, 2))
    limit = _HEAVIEST * np.quantile(sizes[sizes > 0], 0.5, method="lower") if sizes.any() else 1.0
    total = np.tensordot(limit / np.maximum(sizes, limit), squares, 1)
    # The floor protects outputs that these few samples happened not to use.
    return (total / (total.mean() + 1e-30) + 0.05).astype(np.float32)


def projection(job: Job, batch: Batch, rng: np.random.Generator) -> Any:
    """Run the net, and return a random projection of those of its answers that count."""
    task, outputs = job.task, job.net(batch.inputs)
    given = ([*map(tf.constant, part)] for part in (batch.labels, batch.weights))
    total = tf.constant(0.0)
    for head, output, counts in zip(
        task.heads, outputs, task.weights(outputs, *given), strict=True
    ):
        terms = _terms(head, head.scores(output), rng)
        total += tf.reduce_sum(terms * tf.sign(over(counts.combined, terms)))
    return total


def _terms(head: Head, scores: Any, rng: np.random.Generator) -> Any:
    if head.is_vocabulary:
        # With tokens drawn from the model itself, the squared gradient is the Fisher information.
        logits = tf.reshape(scores, (-1, head.width))
        drawn = tf.random.stateless_categorical(logits, 1, rng.integers(2**31, size=2))[:, 0]
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(drawn, logits)
        return tf.reshape(losses, scores.shape[:-1])
    signs = rng.choice([-1.0, 1.0], tuple(scores.shape))
    if head.picks_class:
        signs -= signs.mean(axis=-1, keepdims=True)
    return scores * signs
