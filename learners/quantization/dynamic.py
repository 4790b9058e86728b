"""Dynamic activations are rounded a token at a time, by that token's own range.

They need no calibration, but a few large inputs can take all of a token's levels. Validation
samples show which layers must multiply those apart or stay float, and timings whether integers
pay at all.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.noise import Noise
from kerf.core.quantized import FLOAT_BITS
from kerf.core.ranges import LEVELS
from kerf.evaluation.divergence import Comparison
from kerf.evaluation.fidelity import Fidelity, hooked_predict
from kerf.evaluation.job import Job
from kerf.learners.channel_pruned.costs import workload
from kerf.nets.kernels import Kernel, watching
from kerf.nets.net import Net
from kerf.nets.tree import hooked
from kerf.refit.padding import Padding
from kerf.refit.rows import real_places
from kerf.targets.deployment import Deployment
from kerf.utils.arrays import Array

_MOST_OUTLIERS, _OUTLYING = 8, 4.0
"""Up to this many inputs go apart, if they are this many times the size of the next one."""
_TOLERANCE = 0.003
"""Rounding the activations may add this divergence, which is about 0.3% of a perplexity."""
_TIMED_WEIGHTS = 250_000
"""A smaller kernel's time is mostly that of the call."""
_BATCHES = 4


def integers_pay(job: Job, kernels: Sequence[Kernel], deployment: Deployment) -> bool:
    """Tell whether the kernel that does the most work is no slower in integers."""
    positions = job.profile.positions
    kernel = max(kernels, key=lambda k: k.size * positions.get(k.path, 0))
    if kernel.size < _TIMED_WEIGHTS or not positions.get(kernel.path):
        return True
    loads = [workload(job, kernel)[0]._replace(bits=bits) for bits in (8, FLOAT_BITS)]
    if not deployment.timed_target.integer_kernels or not deployment.can_time(loads):
        return True
    integers, floats = deployment.milliseconds(loads)
    return integers <= 1.2 * floats


def choose_outliers(job: Job, net: Net, kernels: Sequence[Kernel]) -> dict[str, list[int]]:
    """Return the kernels that can round their inputs, each with the inputs that stay float."""
    rounded = {k.path: tf.Variable(tf.ones(k.layout.shape[1]), trainable=False) for k in kernels}
    hooks = [(k.source, partial(_rounding, k, rounded[k.path])) for k in kernels]
    divergence = Comparison(job, net, job.score_samples, hooks)
    candidates, apart = {kernel.path: np.zeros(0, int) for kernel in kernels}, list[str]()

    def assign(apart: Sequence[str], floats: Collection[str]) -> None:
        for path, mask in rounded.items():
            kept = np.isin(np.arange(mask.shape[0]), candidates[path] if path in apart else ())
            mask.assign(~kept * np.float32(path not in floats))

    def with_apart(paths: Sequence[str], floats: Collection[str] = ()) -> float:
        assign(paths, floats)
        return divergence()

    error = with_apart(())
    if error > _TOLERANCE and error > (least := with_apart((), rounded)) + _TOLERANCE:
        candidates, gains = _candidates(job, net, kernels)
        ranked = sorted((path for path in gains if len(candidates[path])), key=lambda p: -gains[p])
        # Each layer with outliers apart takes four more ops, so as few as will do get them.
        goal = max(with_apart(ranked), least) + _TOLERANCE
        while len(apart) < len(ranked) and error > goal:
            error = with_apart(apart := ranked[: max(2 * len(apart), 1)])
    floats, noisiest = list[str](), list[str]()
    fidelity, predict = Fidelity(job, demanded=False), hooked_predict(net, hooks)
    assign(apart, floats)
    while len(floats) < len(kernels) and fidelity.excess(predict, net.predict) > 1:
        noisiest = noisiest or _noisiest(net, kernels, rounded, fidelity.batches[0])
        assign(apart, floats := noisiest[: max(2 * len(floats), 1)])
    kept = (path for path in candidates if path not in floats)
    return {path: candidates[path][: None if path in apart else 0].tolist() for path in kept}


def _noisiest(
    net: Net, kernels: Sequence[Kernel], masks: Mapping[str, Any], inputs: Sequence[Array]
) -> list[str]:
    """Return the kernels' paths, first those whose outputs the rounding of their inputs spoils."""
    noises = {kernel.path: Noise() for kernel in kernels}

    def record(kernel: Kernel, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        exact = call(*args, **kwargs)
        rounded = _rounding(kernel, masks[kernel.path], call, *args, **kwargs)
        noises[kernel.path].add(np.asarray(rounded), np.asarray(exact))
        return exact

    with hooked((kernel.source, partial(record, kernel)) for kernel in kernels):
        net(inputs)
    return sorted(noises, key=lambda path: -max(noises[path].by_channel, noises[path].by_sample))


def _candidates(
    job: Job, net: Net, kernels: Sequence[Kernel]
) -> tuple[dict[str, Array], dict[str, float]]:
    """Return each kernel's largest inputs, and how far the largest stands out."""
    squares = {kernel.path: np.zeros(kernel.layout.shape[1]) for kernel in kernels}
    padding, calls = Padding(job), Counter[str]()

    def record(kernel: Kernel, x: Any) -> None:
        rows, counted = np.square(kernel.rows(x)[0]), real(kernel.path, calls[kernel.path])
        calls[kernel.path] += 1
        rows = rows[real_places(len(rows), counted)]
        squares[kernel.path] += (rows / (rows.max(axis=1, keepdims=True) + 1e-30)).sum(axis=0)

    for batch in islice(job.batches(job.calibration_samples), _BATCHES):
        real = padding.of(batch.inputs)
        calls.clear()
        with hooked(watching(kernels, record)):
            net(batch.inputs)
    candidates, gains = {}, {}
    for path, each in squares.items():
        order = np.argsort(-each)[: _MOST_OUTLIERS + 1]
        sizes = np.sqrt(each[order] / (each[order[-1]] + 1e-30))
        candidates[path] = np.sort(
            order[sizes > _OUTLYING / 2] if sizes[0] > _OUTLYING else order[:0]
        )
        gains[path] = float(sizes[0])
    return candidates, gains


def _rounding(
    kernel: Kernel, mask: Any, call: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Round the inputs under the mask as LiteRT does, with a scale for each row."""
    if (x := kernel.input_of(args, kwargs)) is None or not args:
        return call(*args, **kwargs)
    rows = tf.reshape(tf.cast(x, tf.float32), (-1, mask.shape[0]))
    taken = rows * mask
    low = tf.minimum(tf.reduce_min(taken, 1, keepdims=True), 0)
    scale = (tf.maximum(tf.reduce_max(taken, 1, keepdims=True), 0) - low) / LEVELS + 1e-30
    rows += mask * (tf.round(taken / scale) * scale - taken)
    rounded = tf.ensure_shape(tf.reshape(tf.cast(rows, x.dtype), tf.shape(x)), x.shape)
    return call(rounded, *args[1:], **kwargs)
