"""One pass over a few hundred samples, for the statistics of every kernel."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.evaluation.subject import Job
from kerf.nets.kernels import Kernel
from kerf.nets.profile import first_input
from kerf.nets.speedups import in_float32, sped_up
from kerf.nets.tree import hooked
from kerf.refit.offsets import find_offset
from kerf.refit.statistics import Moments, Statistics, row_picker
from kerf.utils.arrays import Array, generator
from kerf.utils.console import Console

_GRADIENT_BATCHES = 8


def calibrate(job: Job, quietly: bool = False) -> dict[str, Statistics]:
    """The statistics by kernel path. Workers share out the kernels, whose sums are the cost."""
    devices = job.devices
    job = dataclasses.replace(job, console=Console(quiet=True)) if quietly else job
    found: dict[str, Statistics] = {}
    with job.console.timed("calibrate"):
        key = ("calibration", devices.workers)
        own = job.checkpoint.remember(key, partial(_own_statistics, job))
        for worker in range(devices.workers):
            found |= {
                path: Statistics(*parts) for path, parts in devices.share(own, worker).items()
            }
    return {k.path: found.get(k.path) or Statistics.of_shape(k.layout.shape) for k in job.kernels}


def _own_statistics(job: Job) -> dict[str, tuple[Array, Array, Array]]:
    samples, size = job.calibration_samples, job.profile.batch_size(64)
    rng = generator(job.settings.seed, "calibration rows")
    read = [kernel for kernel in job.kernels if kernel.source is not None]
    own = sorted(read, key=lambda k: -k.layout.shape[1])[job.devices.worker :: job.devices.workers]
    moments = {k.path: Moments(k, find_offset(job.net, k) is not None) for k in own}
    share = min(size / len(samples), 1.0)

    def record(kernel: Kernel, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        rows = kernel.rows(first_input(args, kwargs), row_picker(kernel, share, rng))
        if kernel.path in moments:
            moments[kernel.path].add(rows)
        return call(*args, **kwargs)

    with in_float32(job.net), hooked((k.source, partial(record, k)) for k in read):
        for batch in job.console.track(
            samples.batches(size), "calibrate", -(-len(samples) // size)
        ):
            job.net(batch.inputs)
    importances = _importances(job, read, rng)
    found = (
        (path, moments.pop(path).statistics(importances[path]))
        for path in list(moments)
        if moments[path].count
    )
    return {path: (each.gram, each.mean, each.importance) for path, each in found}


def _importances(job: Job, kernels: Sequence[Kernel], rng: np.random.Generator) -> dict[str, Array]:
    """The output side of a Kronecker-factored Gauss-Newton matrix, with a mean of about 1.

    For a random projection of the model's outputs, E[gradient^2] of a weight is close to
    H_ii * importance_j, so a sum over the inputs i leaves the importance.
    """
    sums = [np.zeros(kernel.layout.shape[::2], np.float32) for kernel in kernels]
    weights = [kernel.variable.value for kernel in kernels]
    size = job.profile.batch_size(32)
    with sped_up(job.net, "float32"):
        for batch in job.calibration_samples.select(slice(_GRADIENT_BATCHES * size)).batches(size):
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(weights)
                projection = tf.constant(0.0)
                for head, output in zip(job.task.heads, job.net(batch.inputs), strict=True):
                    signs = rng.choice([-1.0, 1.0], tuple(output.shape))
                    if head.picks_class:
                        signs -= signs.mean(axis=-1, keepdims=True)
                    projection += tf.reduce_sum(head.scores(output) * signs)
            gradients = tape.gradient(projection, weights, unconnected_gradients="zero")
            for total, kernel, gradient in zip(sums, kernels, gradients, strict=True):
                total += np.square(kernel.to_matrix(np.nan_to_num(gradient.numpy()))).sum(axis=1)
    # The floor protects outputs that these few samples happened not to use.
    return {
        kernel.path: np.nan_to_num(total / (total.mean() + 1e-30)) + 0.05
        for kernel, total in zip(kernels, sums, strict=True)
    }
