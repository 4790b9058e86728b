"""The divergence of a net's outputs from its teacher's is measured in a graph traced once."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from kerf.core.data import Batch, Samples
from kerf.core.devices import Devices
from kerf.core.space import SUBSET_DIVISOR, Score
from kerf.evaluation.job import Job
from kerf.nets.net import Net
from kerf.nets.speedups import sped_up
from kerf.nets.tree import Hook, hooked
from kerf.utils.arrays import Array

_MOST_KEPT = 32_000_000
"""Beyond these 128 MB, as with a vocabulary at each token, the teacher runs again each time."""


class Correcting(Protocol):
    """It changes a net's pass by what it has noted of the same batch before."""

    def goals(self, inputs: Sequence[Array]) -> list[Array]: ...

    def applied(self, goals: Sequence[Any]) -> AbstractContextManager[None]: ...


def batch_size(job: Job, samples: Samples) -> int:
    return min(job.profile.batch_size(64), max(math.ceil(len(samples) / SUBSET_DIVISOR), 2))


class Comparison:
    """A comparison measures the net's divergence from the teacher, with its current weights."""

    def __init__(
        self,
        job: Job,
        net: Net,
        samples: Samples,
        hooks: Iterable[tuple[Any, Hook]] = (),
        devices: Devices | None = None,
        correcting: Correcting | None = None,
    ) -> None:
        """Devices take whole batches in turn, and all workers must then measure together."""
        self._job, self._net, self._hooks, self._correcting = job, net, [*hooks], correcting
        kept = len(samples) * sum(math.prod(head.shape) for head in job.task.heads) <= _MOST_KEPT
        self._batches = batches = list[list[Any]]()
        for batch in full_batches(job, samples, batch_size(job, samples)):
            targets = job.teacher.predict(batch.inputs) if kept else []
            goals = correcting.goals(batch.inputs) if correcting else []
            parts = (batch.inputs, batch.labels, batch.weights, targets, goals)
            batches.append([list(map(tf.constant, part)) for part in parts])
        self._sizes = [len(batch[0][0]) for batch in batches]
        specs = job.specs(batch, targets)
        specs.append([tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in goals])
        if not kept:  # It is traced before the hooks, which may be on its own layers.
            self._teach = job.teacher.traced
        with sped_up(net, job.precision), hooked(self._hooks):
            function = tf.function(self._divergence, autograph=False)
            self._traced = function.get_concrete_function(*specs)
        devices = devices or Devices()
        first = max(len(batches) // SUBSET_DIVISOR, 1)
        self._subset = self._runner(devices, batches[:first])
        self._rest = self._runner(devices, batches[first:])

    def _divergence(self, inputs: Any, labels: Any, weights: Any, targets: Any, goals: Any) -> Any:
        with self._correcting.applied(goals) if self._correcting else nullcontext():
            outputs = self._net(inputs)
        counts = self._job.task.weights(outputs, labels, weights)
        return self._job.task.divergence(outputs, targets or self._teach(*inputs), counts)

    def slopes(self, changes: Sequence[tuple[Any, Any]], tidy: Callable[[], None]) -> Array:
        """Return how fast the divergence rises as each variable moves on from a start of its own.

        This is the mean over two batches, or over four samples if that is more. Each takes much
        memory, so `tidy` is called around it.
        """
        found, gates = [], [tf.constant(0.0) for _ in changes]
        tidy()
        for inputs, labels, weights, targets, goals in self._batches[: max(2, 4 // self._sizes[0])]:
            given = (inputs, labels, weights, targets or self._teach(*inputs), goals)
            with sped_up(self._net, "float32"), hooked(self._hooks):
                with tf.GradientTape(watch_accessed_variables=False) as tape:
                    tape.watch(gates)
                    pairs = zip(changes, gates, strict=True)
                    with keras.StatelessScope([(x[0], _gated(*x, gate)) for x, gate in pairs]):
                        divergence = self._divergence(*given)
                found.append(tape.gradient(divergence, gates, unconnected_gradients="zero"))
            tidy()
        return np.mean(found, axis=0)

    def __call__(self) -> float:
        return self.score(math.inf).full

    def score(self, limit: float) -> Score:
        values = self._subset()
        subset = float(np.average(values, weights=self._sizes[: len(values)]))
        if not subset <= limit:
            return Score(subset, math.nan)
        return Score(subset, float(np.average([*values, *self._rest()], weights=self._sizes)))

    def _runner(self, devices: Devices, batches: list[list[Any]]) -> Callable[[], list[float]]:
        def own_values() -> tuple[list[Any], None]:
            own = range(devices.replica(), len(batches), devices.replicas)
            values = [self._traced(*x) if i in own else 0.0 for i, x in enumerate(batches)]
            return [tf.stack(values)], None

        if devices.strategy is None or not batches:
            return lambda: [float(self._traced(*batch)) for batch in batches]
        run = tf.function(lambda: devices.summed(own_values)[0][0], autograph=False)
        return lambda: run().numpy().tolist()


def _gated(variable: Any, start: Any, gate: Any) -> Any:
    """Return the variable's values. Their gradient becomes the gate's at once, and is not held."""
    values, origin = map(tf.convert_to_tensor, (variable, start))

    def slope(gradient: Any) -> Any:
        return tf.cast(
            tf.reduce_sum(tf.convert_to_tensor(gradient) * (values - origin)), tf.float32
        )

    return tf.custom_gradient(lambda _: (values, slope))(gate)


def full_batches(job: Job, samples: Samples, size: int) -> Iterator[Batch]:
    """Where a text has one answer, padding can't count, and a few full batches are the quickest."""
    if samples.lengths is None or any(port.shape[:1] == (None,) for port in job.net.outputs):
        return samples.batches(size)
    order = np.argsort(samples.lengths.read(samples.rows), kind="stable")
    parts = np.array_split(order, math.ceil(len(order) / size))
    middle = len(parts) // 2  # The first batch stands for all, so it has the usual length.
    return map(samples.take, parts[middle:] + parts[:middle])


def closest(job: Job, nets: list[Net]) -> Net:
    """Return the net whose outputs on validation samples are nearest the teacher's."""
    values = [Comparison(job, net, job.score_samples)() for net in nets]
    return nets[int(np.argmin(np.nan_to_num(values, nan=np.inf)))]
