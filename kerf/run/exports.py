"""Writes a model in each format, and measures the files against those of the original."""

import shutil
import tempfile
import weakref
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

from kerf.core.errors import ExportError
from kerf.core.quantized import FLOAT_BITS, Quantized
from kerf.evaluation.subject import Job
from kerf.nets.net import Net
from kerf.targets.checking import EXPORTERS, write_checked
from kerf.targets.timing import time_alternately
from kerf.utils.background import in_background
from kerf.utils.files import size_on_disk


class Exports:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._originals = Path(tempfile.mkdtemp(prefix="kerf-"))
        weakref.finalize(self, shutil.rmtree, self._originals, ignore_errors=True)
        self._tried = False
        self._skipped: dict[str, str] = {}
        self._names = list(dict.fromkeys(job.settings.exports or EXPORTERS))
        self._inputs = job.data.validation.take(slice(job.profile.batch_size(32))).inputs

    def try_original(self) -> None:
        """Export the original: a format that fails does so before the search, not after it."""
        if self._tried:
            return
        with self._job.console.timed("export"):
            for name in self._job.console.track(self._names, "try exports"):
                try:
                    write_checked(EXPORTERS[name], self._job.net, self._originals, self._inputs)
                except ExportError as error:
                    self._skipped[name] = self._give_up(name, error)
        self._tried = True

    def expected_seconds(self) -> float:
        """An estimate for the end of the run: measuring the model, then each of its files."""
        job, size = self._job, self._job.profile.batch_size()
        inputs = job.data.validation.take(slice(size)).inputs
        (milliseconds,) = time_alternately([partial(job.net.predict, inputs)])
        test_pass = milliseconds / 1000 * len(job.data.test) / len(inputs[0])
        files = len(self._names) if self._tried else 0
        passes = (3 + files) * (1 if job.task.labelled else 2)
        return passes * test_pass + 1.1 * job.console.seconds.get("export", 0.0) + files + 1

    def write(self, net: Net, quantized: Quantized, folder: Path) -> dict[str, Any]:
        """The figures of each file, or the reason why it was skipped."""
        self.try_original()
        files: dict[str, Any] = {}
        # Writing is mostly Python and the converter, so test passes run beside it.
        with self._job.console.timed("export"), in_background() as background:
            for name in self._names:
                if name in self._skipped:
                    files[name] = {"skipped": self._skipped[name]}
                    continue
                try:
                    files[name] = self._write(name, net, quantized, folder, background)
                except ExportError as error:
                    files[name] = {"skipped": self._give_up(name, error)}
                    path = folder / EXPORTERS[name].filename
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            for figures in files.values():
                figures |= {"metric": figures["metric"].result()} if "metric" in figures else {}
            for name, figures in files.items():  # Only now is the machine quiet.
                if EXPORTERS[name].timed and "skipped" not in figures:
                    figures |= self._time(name, net, folder)
        if all("skipped" in figures for figures in files.values()):
            raise ExportError("No format can hold this model; the warnings above say why.")
        return files

    def _write(
        self, name: str, net: Net, quantized: Quantized, folder: Path, background: Executor
    ) -> dict[str, Any]:
        job, exporter = self._job, EXPORTERS[name]
        predict, error, written = write_checked(exporter, net, folder, self._inputs, quantized)
        for note in written.notes:
            job.console.warn(f"{exporter.filename}: {note}.")
        paths = [root / exporter.filename for root in (self._originals, folder)]
        batches = job.batches(job.data.test, exporter.filename)
        evaluate = partial(job.task.evaluate, predict, batches, job.net.predict)
        figures = {
            "path": exporter.filename,
            "metric": background.submit(
                job.checkpoint.remember, ("metric", name, net.digest()), evaluate
            ),
            "largest_output_error": error,
            "bytes_before": size_on_disk(paths[0]),
            "bytes": size_on_disk(paths[1]),
            "activation_bits": 8 if written.rounds_activations else FLOAT_BITS,
            **written.figures,
        }
        twin = self._originals / f"wide-{exporter.filename}"
        twin.write_bytes(written.int8_variant) if written.int8_variant else twin.unlink(
            missing_ok=True
        )
        return figures

    def _time(self, name: str, net: Net, folder: Path) -> dict[str, float]:
        job, exporter = self._job, EXPORTERS[name]
        paths = {
            "latency_ms_before": self._originals / exporter.filename,
            "latency_ms": folder / exporter.filename,
            "latency_ms_at_8_bits": self._originals / f"wide-{exporter.filename}",
        }
        paths = {figure: path for figure, path in paths.items() if path.exists()}
        given = (job.settings.latency_threads, job.latency_inputs)
        times = time_alternately([exporter.runner(net, path, *given) for path in paths.values()])
        return dict(zip(paths, times, strict=True))

    def _give_up(self, name: str, error: ExportError) -> str:
        filename = EXPORTERS[name].filename
        settings = self._job.settings
        if name == settings.deploy or (name == "serving" and settings.serving_dir):
            flag = "--deploy" if name == settings.deploy else "--serving_dir"
            raise ExportError(
                f"{flag} needs {filename}, which can't be written: {error}."
            ) from error
        if settings.exports:
            raise ExportError(
                f"Can't write {filename}: {error}. Leave {name} out of --exports."
            ) from error
        self._job.console.warn(f"{filename} is skipped: {error}.")
        return str(error)
