"""The refitter takes a model a layer at a time, and hands each kernel to a learner's solver.

A kernel is refitted on the inputs that the compressed layers before it give, and towards the
teacher's output, so it also makes up for their errors. Its statistics are then freed.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from keras import layers

from kerf.core.execution import Execution
from kerf.evaluation.job import Job
from kerf.nets.graph import Step, Walk
from kerf.nets.kernels import Kernel, find_kernels
from kerf.nets.net import Net
from kerf.nets.tree import layers_by_path
from kerf.refit.calibration import Calibration, free_memory
from kerf.refit.offsets import find_offset
from kerf.refit.padding import RealPositions
from kerf.refit.regression import KernelStep, regress
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array, generator
from kerf.utils.bundles import digest

_LIVE_VALUES = 40_000_000
"""This many values of one layer's output, over all the samples, take 160 MB in each net."""


class Purpose(Enum):
    """A solver is asked for a quick answer, or for a final one on either kind of statistics."""

    ROLLOUT = auto()
    INDEPENDENT = auto()
    SEQUENTIAL = auto()


class Fit(NamedTuple):
    matrix: Array
    details: Any = None
    """These are any arrays that the learner wants back, such as a mask."""


Solve = Callable[[Purpose, Kernel, Array, Statistics], Fit]
"""A solver compresses the matrix that would be best for a kernel, given its statistics."""


class Refitter:
    def __init__(
        self, job: Job, calibration: Calibration, execution: Execution, weighted: bool = True
    ) -> None:
        """Unless it is `weighted`, the solver takes each output alone and needs no importances."""
        self._job, self._calibration, self._execution = job, calibration, execution
        self._weighted = weighted

    def refit(
        self, levels: Mapping[str, float], solve: Solve, start: Net | None = None
    ) -> tuple[Net, dict[str, Any]]:
        """Return a copy with these kernels compressed, and each one's details, both by path.

        If there is a `start`, whose other kernels may be compressed already, it takes the place of
        the copy.
        """
        if levels and self._weighted:
            _ = self._calibration.importances  # The copy can then take their gradients' memory.
        net = start or self._job.net.copy()
        reached = {k.path for each in _kernels_by_step(net).values() for k in each} & set(levels)
        apart = [path for path in levels if path not in reached]
        known = self._calibration.of_few(apart, self._weighted) if apart else None
        details = self.independently(net, apart, levels, solve, known)
        free_memory(self._job)
        details |= self.in_order(net, {p: levels[p] for p in reached}, solve) if reached else {}
        # A time limit may have ended the walk. With a diagonal, solving takes no time.
        if rest := [path for path in levels if path not in details]:
            details |= self.independently(net, rest, levels, solve, self._calibration.diagonals)
        return net, details

    def independently(
        self,
        net: Net,
        paths: Iterable[str],
        levels: Mapping[str, float],
        solve: Solve,
        known: Mapping[str, Statistics] | None = None,
    ) -> dict[str, Any]:
        """Solve each kernel on the teacher's inputs, and keep the mean of its output."""
        kernels, details = {kernel.path: kernel for kernel in find_kernels(net)[0]}, {}
        for path in self._execution.console.track(list(paths), "solve"):
            kernel, statistics = kernels[path], (known or self._calibration)[path]
            original = kernel.matrix()
            work = partial(
                _solved_within_constraint, solve, Purpose.INDEPENDENT, kernel, original, statistics
            )
            key = ("solve", path, levels[path], statistics.is_diagonal)
            matrix, details[path] = self._execution.checkpoint.remember(key, work)
            kernel.variable.assign(kernel.from_matrix(matrix))
            if offset := find_offset(net, kernel):
                lost = statistics.mean[:, None, :] @ (original - matrix)
                shifted = offset.shifted(offset.variable.numpy(), lost)
                offset.variable.assign(within_constraint(offset.variable, shifted))
        return details

    def in_order(
        self,
        student: Net,
        levels: Mapping[str, float],
        solve: Solve,
        columns: Mapping[str, Array] | None = None,
    ) -> dict[str, Any]:
        """Refit these kernels of the student in place, and return their details.

        `columns` gives, for a kernel that lost outputs, those of the teacher's that it keeps.
        """
        job, execution = self._job, self._execution
        assert student.graph is not None and job.net.graph is not None
        ours, theirs, held = Walk(student.graph, []), Walk(job.net.graph, []), 0
        counts, padding = _sample_counts(job), list[RealPositions]()
        originals = {kernel.path: kernel for kernel in job.kernels}
        by_step = _kernels_by_step(student)
        pairs = list(zip(student.graph.steps, job.net.graph.steps, strict=True))
        # What follows the last of these kernels, such as a vocabulary's logits, is not needed.
        needed = (
            i
            for i, (step, _) in enumerate(pairs)
            for k in by_step.get(step, [])
            if k.path in levels
        )
        pairs = pairs[: max(needed, default=-1) + 1]
        start, details = digest([student.digest(), sorted(levels.items())]), {}
        for index, (step, original_step) in enumerate(execution.console.track(pairs, "refit")):
            if execution.clock.left() < 0:
                execution.clock.shorten("refit")
                break
            # As the maps shrink, more samples fit, and the wider kernels there need them.
            if counts[index] >= min(2 * held, counts[-1]) and counts[index] > held:
                for batch in job.batches(job.refit_samples.select(slice(held, counts[index]))):
                    ours.join(batch.inputs, student.graph.steps[:index])
                    theirs.join(batch.inputs, job.net.graph.steps[:index])
                    padding.append(self._calibration.padding.of(batch.inputs))
                held = counts[index]
            for kernel in (k for k in by_step.get(step, []) if k.path in levels):
                kept = (columns or {}).get(kernel.path, slice(None))
                work = partial(
                    regress,
                    KernelStep(student, kernel, step, ours),
                    KernelStep(job.net, originals[kernel.path], original_step, theirs),
                    padding,
                    kept,
                    self._importance(originals[kernel.path])[kept],
                    partial(_solved_within_constraint, solve, Purpose.SEQUENTIAL),
                    generator(job.options.seed, "refit rows", index),
                    min(len(job.data.train) / max(held, 1), 1.0),
                )
                if found := execution.checkpoint.remember(("refit", start, kernel.path), work):
                    matrix, shifted, details[kernel.path] = found
                    kernel.variable.assign(kernel.from_matrix(matrix))
                    if shifted is not None and (offset := find_offset(student, kernel)):
                        offset.variable.assign(within_constraint(offset.variable, shifted))
            ours.advance(step)
            theirs.advance(original_step)
        return details

    def _importance(self, kernel: Kernel) -> Array:
        alike = Statistics.identity(kernel.layout.shape).importance
        return (self._calibration.importances[kernel.path] if self._weighted else alike).ravel()


def _sample_counts(job: Job) -> list[int]:
    """Return, for each step, how many samples a walk can hold from there on."""
    graph, samples = job.net.graph, job.refit_samples
    assert graph is not None
    count = max(_LIVE_VALUES // job.profile.largest_tensor, 16, job.texts_for(job.kernels))
    if count >= len(samples) or not job.net.takes_an_image:
        return [min(count, len(samples))] * len(graph.steps)
    walk, sizes = Walk(graph, [samples.take(slice(2)).inputs]), []
    for step in graph.steps:
        sizes.append(max(math.prod(x.shape[1:]) for x in walk.values[0].values()))
        walk.advance(step)
    ahead = np.maximum.accumulate(sizes[::-1])[::-1]
    return [*np.clip(_LIVE_VALUES // ahead, count, len(samples)).tolist()]


def within_constraint(variable: Any, values: Array) -> Array:
    """Return the values under the variable's own Keras constraint, such as NonNeg."""
    return values if variable.constraint is None else np.asarray(variable.constraint(values))


def _solved_within_constraint(
    solve: Solve, purpose: Purpose, kernel: Kernel, matrix: Array, statistics: Statistics
) -> Fit:
    """A constraint may undo a solver's compensation, so a solve without any competes with it."""
    if kernel.variable.constraint is None:
        return solve(purpose, kernel, matrix, statistics)

    def allowed(values: Array) -> Array:
        return kernel.to_matrix(within_constraint(kernel.variable, kernel.from_matrix(values)))

    starts = ((allowed(matrix), statistics), (allowed(kernel.matrix()), statistics.only_diagonal()))
    fits = (solve(purpose, kernel, *start) for start in starts)
    constrained = (fit._replace(matrix=allowed(fit.matrix)) for fit in fits)
    return min(constrained, key=lambda fit: statistics.error(fit.matrix, matrix))


def _kernels_by_step(net: Net) -> dict[Step, list[Kernel]]:
    """Return the kernels that just one step uses. A shared one has no one place in the order."""
    users: dict[int, list[Step]] = {}
    for step in net.graph.steps if net.graph else ():
        if isinstance(step.operation, layers.Layer):
            for layer in layers_by_path(step.operation).values():
                users.setdefault(id(layer), []).append(step)
    found: dict[Step, list[Kernel]] = {}
    for kernel in find_kernels(net)[0]:
        if len(steps := users.get(id(kernel.source), [])) == 1:
            found.setdefault(steps[0], []).append(kernel)
    return found
