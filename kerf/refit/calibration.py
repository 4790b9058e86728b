"""Calibration measures each kernel's statistics on a few hundred samples, before compression."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from kerf.core.execution import Execution
from kerf.evaluation.job import Job
from kerf.nets.kernels import Kernel, watching
from kerf.nets.speedups import in_float32
from kerf.nets.tree import hooked
from kerf.refit.importances import importances
from kerf.refit.offsets import find_offset
from kerf.refit.padding import Padding, RealPositions
from kerf.refit.rows import RowPicker
from kerf.refit.statistics import WIDEST, Moments, Statistics, block_sizes
from kerf.utils.allocator import give_back
from kerf.utils.arrays import Array, generator
from kerf.utils.bundles import digest

BLOCK_BYTES = 64_000_000
"""Kernels whose Hessians fit in this share a pass. That is all of a ResNet-56's."""


def solving_work(job: Job) -> int:
    """Return the multiplications that a product of each matrix with its Hessian takes."""
    read = (kernel for kernel in job.kernels if kernel.source is not None)
    return sum(kernel.size * min(kernel.layout.shape[1], WIDEST) for kernel in read)


def is_large(job: Job) -> bool:
    """Tell whether solving, and not running the model, is what a search would spend its time on."""
    return solving_work(job) > job.flops_in(0.05)


def free_memory(job: Job) -> None:
    """That takes a third of a second, which only a large model's memory is worth."""
    if is_large(job):
        give_back()


class Calibration:
    """This gives statistics by kernel path, and holds those of one block of kernels at a time.

    A kernel's statistics are the same whatever is measured with them or before them, so a saved
    plan gives the weights of the run that searched for it.
    """

    def __init__(self, job: Job, execution: Execution) -> None:
        self._job, self._execution = job, execution
        self._held: dict[str, Statistics] = {}
        self._blocks: list[list[Kernel]] = [[]]
        for kernel in job.kernels:
            if self._blocks[-1] and sum(map(_bytes, [*self._blocks[-1], kernel])) > BLOCK_BYTES:
                self._blocks.append([])
            self._blocks[-1].append(kernel)

    def hold_all(self) -> "Calibration":
        """Measure every kernel now, for a search, whose roll-outs may change any of them."""
        if len(self._held) < len(self._job.kernels):
            self._held = self._measured(self._job.kernels)
        return self

    def __getitem__(self, path: str) -> Statistics:
        if path not in self._held:
            kernel = next(each for each in self._job.kernels if each.path == path)
            if kernel.source is None:
                return Statistics.identity(kernel.layout.shape)
            self._held = {}
            self._held = self._measured(next(each for each in self._blocks if kernel in each))
        return self._held[path]

    def of_few(self, paths: Collection[str], weighted: bool) -> dict[str, Statistics] | None:
        """Measure these kernels alone, on as many texts as they need, if that is far fewer."""
        job = self._job
        kernels = [kernel for kernel in job.kernels if kernel.path in paths]
        count = job.texts_for(kernels)
        if job.options.calibration_samples or not 0 < count < len(job.calibration_samples) / 2:
            return None
        fewer = replace(job, options=replace(job.options, calibration_samples=count))
        own = Calibration(fewer, self._execution.section(digest(sorted(paths))))
        alike = {k.path: Statistics.identity(k.layout.shape).importance for k in kernels}
        own.importances = self.importances if weighted else alike
        return own._measured(kernels)

    @cached_property
    def diagonals(self) -> dict[str, Statistics]:
        """Return every kernel's statistics with only the Hessian's diagonal, which is small."""
        if len(self._blocks) == 1:
            return {k.path: self[k.path].only_diagonal() for k in self._job.kernels}
        return self._measured(self._job.kernels, only_diagonal=True)

    @cached_property
    def importances(self) -> dict[str, Array]:
        """Return the importances alone, which take a few batches and not a whole pass."""
        execution, work = self._execution, partial(importances, self._job)
        with execution.console.timed("calibrate"):
            return execution.devices.share(execution.checkpoint.remember("importances", work))

    @cached_property
    def padding(self) -> Padding:
        return Padding(self._job)

    def _measured(
        self, kernels: list[Kernel], only_diagonal: bool = False
    ) -> dict[str, Statistics]:
        """Share the kernels out among the workers, and keep the result for a resumed run."""
        console, devices = self._execution.console, self._execution.devices
        read = [kernel for kernel in kernels if kernel.source is not None]
        own = sorted(read, key=lambda k: -k.layout.shape[1])[devices.worker :: devices.workers]
        whole = len(kernels) == len(self._job.kernels) and not only_diagonal
        part = () if whole else (kernels[0].path, only_diagonal)
        work = partial(self._measure, own, self.importances, only_diagonal)
        found = {k.path: Statistics.identity(k.layout.shape) for k in kernels}
        free_memory(self._job)
        with console.timed("calibrate"):
            mine = self._execution.checkpoint.remember(
                ("calibration", devices.workers, *part), work
            )
            for worker in range(devices.workers):
                for path, fields in devices.share(mine, worker).items():
                    found[path] = Statistics(*fields)
        return found

    def _measure(
        self, kernels: Sequence[Kernel], importances: dict[str, Array], only_diagonal: bool
    ) -> dict[str, tuple[Any, ...]]:
        """Return the fields of these kernels' statistics."""
        job, net, padding = self._job, self._job.net, self.padding
        samples, size = job.calibration_samples, job.profile.batch_size(64)
        if only_diagonal and samples.lengths is not None:  # A few tokens tell a diagonal.
            samples = samples.select(slice(max(len(samples) // 4, 8)))
        share, seed = min(size / len(samples), 1.0), job.options.seed
        pickers = {k.path: RowPicker(k, share, generator(seed, f"rows {k.path}")) for k in kernels}
        moments = {
            k.path: Moments(k.layout.shape[1], find_offset(net, k) is not None, only_diagonal)
            for k in kernels
        }

        def record(real: RealPositions, calls: Counter[str], kernel: Kernel, x: Any) -> None:
            path, picker = kernel.path, pickers[kernel.path]
            picked = picker.pick(x, real(path, calls[path]))
            moments[path].add(picked.rows, scales=picker.scales(picked.samples, picked.rows))
            calls[path] += 1

        for positions in self._execution.console.track(samples.batch_positions(size), "calibrate"):
            inputs = samples.take(positions).inputs
            hooks = watching(kernels, partial(record, padding.of(inputs), Counter()))
            with in_float32(net), hooked(hooks):
                net(inputs)
        seen = [path for path in moments if moments[path].count]
        found = ((path, moments.pop(path).statistics(importances[path])) for path in seen)
        return {path: (each.hessian, each.mean, each.importance) for path, each in found}


def _bytes(kernel: Kernel) -> int:
    groups, inputs, _ = kernel.layout.shape
    return 0 if kernel.source is None else 4 * groups * sum(n**2 for n in block_sizes(inputs))
