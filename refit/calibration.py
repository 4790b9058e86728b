"""Calibration measures each kernel's statistics on a few hundred samples, before compression."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.execution import Execution
from kerf.evaluation.head import Head
from kerf.evaluation.subject import Subject
from kerf.nets.kernels import Kernel, watching
from kerf.nets.speedups import in_float32, sped_up
from kerf.nets.tree import hooked
from kerf.refit.offsets import find_offset
from kerf.refit.statistics import WIDEST, Moments, Statistics, block_sizes, row_picker
from kerf.utils.arrays import Array, generator
from kerf.utils.console import Console

BLOCK_BYTES = 64_000_000
"""Kernels whose Hessians fit in this share a pass. That is all of a ResNet-56's."""
_GRADIENT_BATCHES = 8
"""Importances only weigh outputs against each other, so 256 samples are precise enough."""
_VOCABULARY = 2048
"""An output of more classes is taken for a vocabulary, nearly all of which is unlikely."""
_LARGE_WORK = 5e9
"""At these multiplications for a product with every Hessian, solving a plan takes seconds."""


def solving_work(subject: Subject) -> int:
    """Return the multiplications that a product of each matrix with its Hessian takes."""
    read = (kernel for kernel in subject.kernels if kernel.source is not None)
    return sum(kernel.size * min(kernel.layout.shape[1], WIDEST) for kernel in read)


def is_large(subject: Subject) -> bool:
    """Tell whether solving, and not running the model, is what a search would spend its time on."""
    return solving_work(subject) > _LARGE_WORK


class Calibration:
    """This gives statistics by kernel path, and holds those of one block of kernels at a time."""

    def __init__(self, subject: Subject, execution: Execution) -> None:
        self._subject, self._execution = subject, execution
        self._held: dict[str, Statistics] = {}
        self._blocks: list[list[Kernel]] = [[]]
        for kernel in subject.kernels:
            if self._blocks[-1] and sum(map(_bytes, [*self._blocks[-1], kernel])) > BLOCK_BYTES:
                self._blocks.append([])
            self._blocks[-1].append(kernel)

    @property
    def is_one_block(self) -> bool:
        return len(self._blocks) == 1

    def hold_all(self) -> "Calibration":
        """Measure every kernel now, for a search, whose roll-outs may change any of them."""
        if len(self._held) < len(self._subject.kernels):
            self._blocks = [self._subject.kernels]
            self._held = self._measured(self._subject.kernels)
        return self

    def __getitem__(self, path: str) -> Statistics:
        if path not in self._held:
            kernel = next(each for each in self._subject.kernels if each.path == path)
            if kernel.source is None:
                return Statistics.identity(kernel.layout.shape)
            self._held = {}
            self._held = self._measured(next(each for each in self._blocks if kernel in each))
        return self._held[path]

    @cached_property
    def diagonals(self) -> dict[str, Statistics]:
        """Return every kernel's statistics with only the Hessian's diagonal, which is small."""
        if self.is_one_block:
            return {k.path: self[k.path].only_diagonal() for k in self._subject.kernels}
        return self._measured(self._subject.kernels, only_diagonal=True)

    @cached_property
    def importances(self) -> dict[str, Array]:
        """Return the importances alone, which take a few batches and not a whole pass."""
        subject, execution = self._subject, self._execution
        read = [kernel for kernel in subject.kernels if kernel.source is not None]
        if self.is_one_block:
            return {kernel.path: self[kernel.path].importance for kernel in read}
        work = partial(_importances, subject, read, generator(subject.options.seed, "importances"))
        with execution.console.timed("calibrate"):
            return execution.devices.share(execution.checkpoint.remember("importances", work))

    def _measured(
        self, kernels: list[Kernel], only_diagonal: bool = False
    ) -> dict[str, Statistics]:
        """Share the kernels out among the workers, and keep the result for a resumed run."""
        console, devices = self._execution.console, self._execution.devices
        read = [kernel for kernel in kernels if kernel.source is not None]
        own = sorted(read, key=lambda k: -k.layout.shape[1])[devices.worker :: devices.workers]
        part = () if self.is_one_block else (kernels[0].path, only_diagonal)
        work = partial(_measure, self._subject, read, own, only_diagonal, console)
        found = {k.path: Statistics.identity(k.layout.shape) for k in kernels}
        with console.timed("calibrate"):
            mine = self._execution.checkpoint.remember(
                ("calibration", devices.workers, *part), work
            )
            for worker in range(devices.workers):
                for path, (hessian, *rest) in devices.share(mine, worker).items():
                    # The first release's checkpoints hold a Hessian as one array.
                    blocks = [hessian] if isinstance(hessian, np.ndarray) else hessian
                    found[path] = Statistics(blocks, *rest)
        return found


def _bytes(kernel: Kernel) -> int:
    groups, inputs, _ = kernel.layout.shape
    return 0 if kernel.source is None else 4 * groups * sum(n**2 for n in block_sizes(inputs))


def _measure(
    subject: Subject,
    kernels: Sequence[Kernel],
    own: Sequence[Kernel],
    only_diagonal: bool,
    console: Console,
) -> dict[str, tuple[Any, ...]]:
    """Return the fields of the `own` kernels' statistics. All draw rows, so that workers agree."""
    samples, size = subject.calibration_samples, subject.profile.batch_size(64)
    rng, share = generator(subject.options.seed, "calibration rows"), min(size / len(samples), 1.0)
    moments = {
        k.path: Moments(k.layout.shape[1], find_offset(subject.net, k) is not None, only_diagonal)
        for k in own
    }

    def record(kernel: Kernel, x: Any) -> None:
        rows = kernel.rows(x, row_picker(kernel, share, rng))
        if kernel.path in moments:
            moments[kernel.path].add(rows)

    with in_float32(subject.net), hooked(watching(kernels, record)):
        for positions in console.track(samples.batch_positions(size), "calibrate"):
            subject.net(samples.take(positions).inputs)
    importances = _importances(subject, kernels, rng)
    seen = [path for path in moments if moments[path].count]
    found = ((path, moments.pop(path).statistics(importances[path])) for path in seen)
    return {path: (each.hessian, each.mean, each.importance) for path, each in found}


def _importances(
    subject: Subject, kernels: Sequence[Kernel], rng: np.random.Generator
) -> dict[str, Array]:
    """Estimate the output side of a Kronecker-factored Gauss-Newton matrix, with a mean of 1.

    For a random projection of the model's outputs, E[gradient^2] of a weight is close to
    H_ii * importance_j, so a sum over the inputs i leaves the importance.
    """
    sums = [np.zeros(kernel.layout.shape[::2], np.float32) for kernel in kernels]
    weights = [kernel.variable.value for kernel in kernels]
    size = subject.profile.batch_size(32)
    samples = subject.calibration_samples.select(slice(_GRADIENT_BATCHES * size))
    with sped_up(subject.net, "float32"):
        for batch in islice(samples.batches(size), _GRADIENT_BATCHES):
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(weights)
                projection = tf.constant(0.0)
                for head, output in zip(subject.task.heads, subject.net(batch.inputs), strict=True):
                    projection += _projection(head, head.scores(output), rng)
            gradients = tape.gradient(projection, weights, unconnected_gradients="zero")
            for total, kernel in zip(sums, kernels, strict=True):
                gradient = np.nan_to_num(tf.convert_to_tensor(gradients.pop(0)).numpy(), copy=False)
                total += np.square(kernel.to_matrix(gradient)).sum(axis=1)
    # The floor protects outputs that these few samples happened not to use.
    return {
        kernel.path: np.nan_to_num(total / (total.mean() + 1e-30)) + 0.05
        for kernel, total in zip(kernels, sums, strict=True)
    }


def _projection(head: Head, scores: Any, rng: np.random.Generator) -> Any:
    if head.picks_class and head.width > _VOCABULARY:
        # With tokens drawn from the model itself, the squared gradient is the Fisher information.
        logits = tf.reshape(scores, (-1, head.width))
        drawn = tf.random.stateless_categorical(logits, 1, rng.integers(2**31, size=2))[:, 0]
        return tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(drawn, logits))
    signs = rng.choice([-1.0, 1.0], tuple(scores.shape))
    if head.picks_class:
        signs -= signs.mean(axis=-1, keepdims=True)
    return tf.reduce_sum(scores * signs)
