"""Refits each kernel in turn, on the inputs that the already compressed layers give it.

The target stays the original layer's output, so a layer also makes up for the errors before it.
A roll-out can't afford this; the one plan that is applied can.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from keras import layers

from kerf.evaluation.subject import Job
from kerf.nets.graph import Step, Walk
from kerf.nets.kernels import Kernel, find_kernels, is_stock
from kerf.nets.linear import following_norm, linear_step, norm_gain
from kerf.nets.net import Net
from kerf.nets.profile import first_input
from kerf.nets.tree import hooked, layers_by_path
from kerf.refit.offsets import find_offset
from kerf.refit.statistics import Moments, Statistics, row_picker
from kerf.utils.arrays import Array, generator

Compress = Callable[[Kernel, Array, Statistics], tuple[Array, Any]]
"""From a kernel's best unconstrained matrix, and its statistics, to the matrix to keep and to
any arrays that the learner wants back, such as a mask."""

_LIVE_VALUES = 40_000_000
"""The most values of one layer's output, over all the samples, that are held at once."""


def refit_in_order(
    job: Job,
    student: Net,
    statistics: Mapping[str, Statistics],
    compress: Mapping[str, Compress],
    columns: Mapping[str, Array] | None = None,
) -> dict[str, Any]:
    """Refit in place the student's kernels that `compress` names. The model must have a graph.

    `columns` gives, for a kernel that lost outputs, those of the original that it keeps.
    Returns what `compress` gave besides each matrix. A time limit may leave later kernels out.
    """
    assert student.graph is not None and job.net.graph is not None
    count = max(_LIVE_VALUES // job.profile.largest_tensor, 16)
    samples = job.calibration_samples.select(slice(count))
    batches = [batch.inputs for batch in samples.batches(job.profile.batch_size())]
    ours, theirs = Walk(student.graph, batches), Walk(job.net.graph, batches)
    originals = {kernel.path: kernel for kernel in job.kernels}
    by_step = _kernels_by_step(student)
    pairs = list(zip(student.graph.steps, job.net.graph.steps, strict=True))
    start, extras = student.digest(), {}
    for index, (step, original_step) in enumerate(job.console.track(pairs, "refit")):
        if job.clock.left() < 0:
            job.clock.shorten("refit")
            break
        for kernel in by_step.get(step, []):
            if kernel.path in compress and statistics[kernel.path].is_full:
                kept = (columns or {}).get(kernel.path, slice(None))
                refit = partial(
                    _refit,
                    _Site(student, kernel, step, ours),
                    _Site(job.net, originals[kernel.path], original_step, theirs),
                    kept,
                    statistics[kernel.path].importance.ravel()[kept],
                    compress[kernel.path],
                    generator(job.settings.seed, "refit rows", index),
                )
                if found := job.checkpoint.remember(("refit", start, kernel.path), refit):
                    matrix, shifted, extras[kernel.path] = found
                    kernel.variable.assign(kernel.from_matrix(matrix))
                    if shifted is not None and (offset := find_offset(student, kernel)):
                        offset.variable.assign(shifted)
        ours.advance(step)
        theirs.advance(original_step)
    return extras


def _kernels_by_step(net: Net) -> dict[Step, list[Kernel]]:
    """The kernels that just one step uses. A shared one has no single place in the order."""
    assert net.graph is not None
    users: dict[int, list[Step]] = {}
    for step in net.graph.steps:
        if isinstance(step.operation, layers.Layer):
            for layer in layers_by_path(step.operation).values():
                users.setdefault(id(layer), []).append(step)
    found: dict[Step, list[Kernel]] = {}
    for kernel in find_kernels(net)[0]:
        if len(steps := users.get(id(kernel.source), [])) == 1:
            found.setdefault(steps[0], []).append(kernel)
    return found


@dataclass(frozen=True)
class _Site:
    """A kernel at the moment when a walk has reached its step."""

    net: Net
    kernel: Kernel
    step: Step
    walk: Walk

    def inputs(self, batch: int) -> list[Any]:
        """What the kernel's layer is given, each time that the step calls it."""
        values = self.walk.values[batch]
        if self.kernel.source is self.step.operation:
            return [first_input(*self.step.arguments(values))]
        seen = []

        def record(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            seen.append(first_input(args, kwargs))
            return call(*args, **kwargs)

        with hooked([(self.kernel.source, record)]):
            self.step.run(values)
        return seen

    def shortcut(self) -> tuple[int, Array] | None:
        """The known tensor that this kernel's output is added to, and the gain on the way."""
        assert self.net.graph is not None
        if linear_step(self.net, self.kernel) is None:
            return None
        last, gain = self.step, np.ones(1, np.float32)
        if norm := following_norm(self.net, self.step):
            last, gain = norm, norm_gain(norm.operation)
        add = self.net.graph.only_reader(last)
        if add is None or not is_stock(add.operation, layers.Add) or len(add.inputs) != 2:
            return None
        other = add.inputs[add.inputs[0] == last.outputs[0]]
        same_shape = len({tensor.shape for tensor in add.node.input_tensors}) == 1
        return (other, gain) if same_shape and other in self.walk.values[0] else None

    def rows_of(self, tensor: int, batch: int, picked: Array) -> Array:
        values = np.asarray(self.walk.values[batch][tensor], np.float32)
        return values.reshape(-1, values.shape[-1])[picked]


def _refit(
    ours: _Site,
    theirs: _Site,
    kept: Array | slice,
    importance: Array,
    compress: Compress,
    rng: np.random.Generator,
) -> tuple[Array, Array | None, Any] | None:
    """Ridge regression from our rows X to their outputs Y, around the best matrix W so far:

    W* = W + H^-1 X^T (Y - X W) / n

    Returns the compressed matrix, the value of its offset, and what else `compress` gave.
    """
    kernel = ours.kernel
    groups, _, outputs = kernel.layout.shape
    original = theirs.kernel.matrix()
    start = original if original.shape == kernel.layout.shape else kernel.matrix()
    offset, original_offset = find_offset(ours.net, kernel), find_offset(theirs.net, theirs.kernel)
    moments = Moments(kernel, centred=offset is not None)
    shortcut = ours.shortcut()
    choose = row_picker(kernel, 1 / len(ours.walk.values), rng)
    picked: dict[int, Array] = {}

    def pick(count: int) -> Array:
        if count not in picked:
            picked[count] = choose(count)
        return picked[count]

    for batch in range(len(ours.walk.values)):
        for x, original_x in zip(ours.inputs(batch), theirs.inputs(batch), strict=True):
            picked.clear()
            rows = kernel.rows(x, pick)
            wanted = (theirs.kernel.rows(original_x, pick) @ original).transpose(1, 0, 2)
            wanted = wanted.reshape(len(wanted), -1)[:, kept]
            if shortcut is not None:
                (tensor, gain), (places,) = shortcut, picked.values()
                error = theirs.rows_of(tensor, batch, places)[:, kept]
                error -= ours.rows_of(tensor, batch, places)
                wanted += error * gain / (gain**2 + 0.01 * np.mean(gain**2) + 1e-20)
            wanted = wanted.reshape(-1, groups, outputs).transpose(1, 0, 2)
            moments.add(rows, wanted - rows @ start)
    if not moments.count:
        return None
    found = moments.statistics(importance.reshape(groups, outputs))
    missing, cross = moments.targets()
    matrix, extra = compress(kernel, start + found.inverse @ cross, found)
    if offset is None or original_offset is None:
        return matrix, None, extra
    shift = missing[:, None, :] + found.mean[:, None, :] @ (start - matrix)
    before = original_offset.variable.numpy().ravel()[kept].reshape(offset.variable.shape)
    return matrix, offset.shifted(before, shift), extra
