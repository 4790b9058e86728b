"""A deployment tells what a model costs in its target, in bytes and in time."""

import hashlib
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kerf.core.errors import ExportError, KerfError
from kerf.core.execution import Execution
from kerf.core.quantized import FLOAT_BITS, Quantized
from kerf.core.workload import Workload
from kerf.evaluation.fidelity import calibrated
from kerf.evaluation.job import Job
from kerf.nets.decoding import joined
from kerf.nets.net import Net
from kerf.targets.base import Target
from kerf.targets.checking import write_checked
from kerf.targets.footprint import Footprint, footprint
from kerf.targets.latency_table import LatencyTable, this_machine
from kerf.targets.registry import DEFAULT, TARGETS
from kerf.targets.timing import fastest, time_alternately
from kerf.utils.arrays import Array
from kerf.utils.bundles import digest
from kerf.utils.files import size_on_disk

_NOTHING = Workload(False, 1, 1, 1, 1)
"""Its time is that of the call alone, which a whole model pays only once."""


@dataclass(frozen=True)
class TimingOptions:
    latency_batch: int
    latency_threads: int
    latency_table: str | None


class TrialExport(NamedTuple):
    """A trial export costs this much. A figure that the target doesn't give is zero."""

    bytes: int
    ram: int
    milliseconds: float


class Deployment:
    def __init__(
        self,
        target: Target,
        requested: bool,
        job: Job,
        options: TimingOptions,
        execution: Execution,
    ) -> None:
        """`requested` says that --deploy, or a budget on a file, asks for the target's file."""
        self.target, self.requested, self.execution = target, requested, execution
        self.timed_target = target if target.timed or target.simulated else TARGETS[DEFAULT]()
        self._job, self.options = job, options
        self._used: dict[str, float] = {}

    def calibrated(self, target: Target, quantized: Quantized | None = None) -> Quantized:
        """Add the samples with which a target of only integers rounds what no learner has."""
        is_original, job = quantized is None, self._job
        quantized = quantized or Quantized()
        if not target.only_integers or quantized.calibration:
            return quantized
        bits = target.options.activation_bits or 8
        found = calibrated(replace(quantized, activation_bits=bits), job, demanded=True)
        return self._for_costs(found) if is_original else found

    def _for_costs(self, quantized: Quantized) -> Quantized:
        """Ranges seldom change a file's size or time, so these get no long pass over the data."""
        samples = len(self._job.data.train)
        is_short = self._job.affordable(0.2, 0, 20_000) >= samples
        return quantized if is_short else replace(quantized, training=None)

    def trial(self, net: Net, quantized: Quantized | None = None) -> TrialExport:
        quantized = self._for_costs(self.calibrated(self.target, quantized))
        with tempfile.TemporaryDirectory(prefix="kerf-") as folder:
            path = Path(folder) / self.target.filename
            try:
                notes = self.target.exporter.write(net, path, quantized)
                if net.decoder:
                    notes = self.target.exporter.add_decoder(net, path, quantized, notes)
            except ExportError as error:
                raise KerfError(
                    f"The budget is for {path.name} with --deploy {self.target.name}, which can't "
                    f"be written: {error}."
                ) from error
            size = notes.budgeted_bytes or size_on_disk(path)
            time = notes.figures.get("estimated_ms")
            return TrialExport(size, notes.least_ram or 0, time or 0.0)

    def file_bytes(self, net: Net, quantized: Quantized) -> int:
        return self.trial(net, quantized).bytes

    def runner(self, target: Target, path: Path) -> Callable[[], object]:
        """Return one pass of a written file, at the batch and threads at which files are timed."""
        threads = self.options.latency_threads
        return target.exporter.runner(self._whole, path, threads, self._timed_inputs)

    def footprint(self, target: Target, path: Path) -> Footprint:
        """Return what it takes to load a written file and to get its first answer."""
        inputs = self._timed_inputs

        def load() -> object:
            predict = target.exporter.load(self._whole, path, self.options.latency_threads)
            predict(inputs)
            return predict

        return footprint(load)

    @cached_property
    def _whole(self) -> Net:
        return joined(self._job.net)

    @cached_property
    def _timed_inputs(self) -> list[Array]:
        samples = self._job.data.validation
        return samples.take(np.arange(self.options.latency_batch) % len(samples)).inputs

    @cached_property
    def _table(self) -> LatencyTable:
        options = self.options
        wanted = (self.timed_target.runtime, options.latency_batch, options.latency_threads)
        if options.latency_table:
            table = LatencyTable.read(Path(options.latency_table).expanduser())
            if (table.runtime, table.batch, table.threads) != wanted:
                raise KerfError(
                    f"{options.latency_table} was measured with --deploy {table.runtime} "
                    f"--latency_batch {table.batch} --latency_threads {table.threads}. "
                    "Give the same."
                )
            return table
        table = LatencyTable(this_machine(), *wanted)
        try:
            return LatencyTable.read(table.cache_path)
        except KerfError:
            return table

    @property
    def is_local(self) -> bool:
        return self._table.machine == this_machine()

    def used(self) -> LatencyTable | None:
        """Return the timings that this run went by."""
        if not self._used:
            return None
        return LatencyTable(**{**vars(self._table), "milliseconds": self._used})

    def can_time(self, workloads: Sequence[Workload]) -> bool:
        """Say whether these can be measured here, or are in the table that was brought along."""
        known = (_key(load) in self._table.milliseconds for load in workloads)
        return not self.options.latency_table or all(known)

    def milliseconds(self, workloads: Sequence[Workload]) -> list[float]:
        run, options = self.timed_target.exporter.workload_runner, self.options

        def measure(load: Workload) -> float:
            return fastest(run(load, options.latency_batch, options.latency_threads))

        self._ensure({_key(load): partial(measure, load) for load in (_NOTHING, *workloads)})
        return [max(self._used[_key(load)] - self._used[_key(_NOTHING)], 0.0) for load in workloads]

    def original_milliseconds(self) -> float:
        job = self._job
        shapes = [tuple(weight.shape) for weight in job.net.weights.values()]
        name = hashlib.sha256(repr((shapes, job.profile.flops)).encode()).hexdigest()[:16]
        key = f"model {name}"
        self._ensure({key: lambda: fastest(self._original, seconds=0.5)})
        return self._used[key]

    def measured_share(self, net: Net, quantized: Quantized | None = None) -> float | None:
        if not self.is_local:
            return None
        with self.execution.console.timed("time"):
            before, after = self.execution.checkpoint.remember(
                ("latency", net.digest()),
                lambda: time_alternately([self._original, self._exported(net, quantized)]),
            )
        self.execution.console.say(
            f"The exported plan takes {after / before:.2f} of the original's time."
        )
        return after / before

    def _ensure(self, measures: dict[str, Callable[[], float]]) -> None:
        key = ("timings", digest(list(measures)))
        self._used |= self.execution.checkpoint.remember(key, partial(self._looked_up, measures))

    def _looked_up(self, measures: dict[str, Callable[[], float]]) -> dict[str, float]:
        table, console = self._table, self.execution.console
        missing = [key for key in measures if key not in table.milliseconds]
        if missing and self.options.latency_table:
            raise KerfError(
                f"{self.options.latency_table} has no timings for this model. Make the table on "
                "the target machine with --measure_latency and the same --model and --dataset."
            )
        if missing:
            with console.timed("time"):
                # Two rounds, so that one busy moment can't spoil an entry for good.
                for key in console.track(missing * 2, "time layers"):
                    table.milliseconds[key] = min(
                        measures[key](), table.milliseconds.get(key, np.inf)
                    )
            try:
                table.write(table.cache_path)
            except OSError as error:
                console.warn(
                    f"Can't cache the timings in {table.cache_path.parent}: {error.strerror}."
                )
        return {key: table.milliseconds[key] for key in measures}

    @cached_property
    def _original(self) -> Callable[[], object]:
        return self._exported(self._job.net)

    def _exported(self, net: Net, quantized: Quantized | None = None) -> Callable[[], object]:
        target, folder = self.timed_target, Path(tempfile.mkdtemp(prefix="kerf-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        inputs = self._job.data.validation.take(slice(2)).inputs
        try:
            quantized = quantized and self._for_costs(quantized)
            write_checked(target, net, folder, inputs, quantized, for_costs=True)
        except ExportError as error:
            raise KerfError(
                f"--keep_latency times {target.filename}, which can't be written: {error}. "
                "Choose another --deploy, or --keep_flops."
            ) from error
        return self.runner(target, folder / target.filename)


def _key(load: Workload) -> str:
    kind = "depthwise" if load.depthwise else "convolution"
    kind = kind if load.bits == FLOAT_BITS else f"int{load.bits} {kind}"
    kind += f" block_density={load.block_density:g}" if load.block_density < 1 else ""
    return f"{kind} positions={load.positions} taps={load.taps} in={load.inputs} out={load.outputs}"
