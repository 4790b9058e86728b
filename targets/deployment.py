"""The timings behind --keep_latency."""

import hashlib
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from kerf.core.errors import ExportError, KerfError
from kerf.core.quantized import FLOAT_BITS, Quantized
from kerf.core.workload import Workload
from kerf.evaluation.subject import Job
from kerf.nets.net import Net
from kerf.targets.checking import EXPORTERS, write_checked
from kerf.targets.latency_table import LatencyTable, this_machine
from kerf.targets.timing import fastest, time_alternately
from kerf.targets.workloads import RUNNERS
from kerf.utils.bundles import digest

_NOTHING = Workload(False, 1, 1, 1, 1)
"""Its time is that of the call alone, which a whole model pays only once."""


class Latency:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._settings = job.settings
        self._runtime = job.settings.deploy or "litert"
        self._used: dict[str, float] = {}

    @cached_property
    def _table(self) -> LatencyTable:
        settings = self._settings
        wanted = (self._runtime, settings.latency_batch, settings.latency_threads)
        if settings.latency_table:
            table = LatencyTable.read(Path(settings.latency_table).expanduser())
            if (table.runtime, table.batch, table.threads) != wanted:
                raise KerfError(
                    f"{settings.latency_table} was measured with --deploy {table.runtime} "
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
        """The timings that this run went by."""
        if not self._used:
            return None
        return LatencyTable(**{**vars(self._table), "milliseconds": self._used})

    def milliseconds(self, workloads: Sequence[Workload]) -> list[float]:
        settings = self._settings

        def measure(load: Workload) -> float:
            return fastest(
                RUNNERS[self._runtime](load, settings.latency_batch, settings.latency_threads)
            )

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
        with self._job.console.timed("time"):
            before, after = self._job.checkpoint.remember(
                ("latency", net.digest()),
                lambda: time_alternately([self._original, self._exported(net, quantized)]),
            )
        self._job.console.say(
            f"The exported plan takes {after / before:.2f} of the original's time."
        )
        return after / before

    def _ensure(self, measures: dict[str, Callable[[], float]]) -> None:
        key = ("timings", digest(list(measures)))
        self._used |= self._job.checkpoint.remember(key, partial(self._looked_up, measures))

    def _looked_up(self, measures: dict[str, Callable[[], float]]) -> dict[str, float]:
        table, console = self._table, self._job.console
        missing = [key for key in measures if key not in table.milliseconds]
        if missing and self._settings.latency_table:
            raise KerfError(
                f"{self._settings.latency_table} has no timings for this model. Make the table on "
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
        settings, inputs = self._settings, self._job.latency_inputs
        exporter, folder = EXPORTERS[self._runtime], Path(tempfile.mkdtemp(prefix="kerf-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        checked = self._job.data.validation.take(slice(2)).inputs
        try:
            write_checked(exporter, net, folder, checked, quantized)
        except ExportError as error:
            raise KerfError(
                f"--keep_latency times {exporter.filename}, which can't be written: {error}. "
                "Choose another --deploy, or --keep_flops."
            ) from error
        return exporter.runner(net, folder / exporter.filename, settings.latency_threads, inputs)


def _key(load: Workload) -> str:
    kind = "depthwise" if load.depthwise else "convolution"
    kind = kind if load.bits == FLOAT_BITS else f"int{load.bits} {kind}"
    return f"{kind} positions={load.positions} taps={load.taps} in={load.inputs} out={load.outputs}"
