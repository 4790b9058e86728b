"""The model is written for each target, and its files are measured against the original's."""

import shutil
import tempfile
import weakref
from collections.abc import Container, Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from kerf.core.errors import ExportError, MismatchError
from kerf.core.quantized import FLOAT_BITS, Quantized
from kerf.core.report import FileReport
from kerf.evaluation.job import Job
from kerf.evaluation.scores import Scores
from kerf.evaluation.task import Predict
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.run.scoring import Scored
from kerf.targets.base import Target
from kerf.targets.checking import write_checked
from kerf.targets.deployment import Deployment
from kerf.targets.registry import SPARE
from kerf.targets.timing import time_alternately
from kerf.utils.background import in_background
from kerf.utils.files import size_on_disk
from kerf.utils.text import gist

_SMALLER, _FASTER, _SLOWER = 0.95, 0.9, 1.2
"""A file within these shares of the original has not changed, as timings spread by a tenth."""
_NOTICED_MS = 0.1
"""A smaller loss of time is lost in the cost of a request."""
_MOST_WALKED = 20_000_000
"""The damage by layer of a model with more parameters is left to `kerf compare`."""
_COMPARED = ("ram_bytes", "flash_bytes", "compiled_bytes", "cycles")


class Exports:
    def __init__(
        self, job: Job, targets: Sequence[Target], asked: bool, deployment: Deployment
    ) -> None:
        """`asked` says that --exports names the targets, so that none may be skipped."""
        self.job, self.targets, self.deployment = job, list(targets), deployment
        self._asked, self._console = asked, deployment.execution.console
        self._originals = Path(tempfile.mkdtemp(prefix="kerf-"))
        weakref.finalize(self, shutil.rmtree, self._originals, ignore_errors=True)
        self._skipped: dict[str, str] = {}
        self._before: dict[str, FileReport] = {}
        self._inputs = job.data.validation.take(slice(job.profile.batch_size(32))).inputs

    def try_original(self) -> None:
        """Export the original, so that a format that fails does so before any long work."""
        with self._console.timed("export"):
            for target in (each for each in self.targets if each.name not in self._skipped):
                try:
                    self._export_original(target)
                except ExportError as error:
                    self._skipped[target.name] = self._give_up(target, error)

    def _export_original(self, target: Target) -> None:
        if target.generates:
            self._before[target.name] = {}
        elif target.name not in self._before:
            given = (self._originals, self._inputs, self.deployment.calibrated(target))
            try:
                notes = write_checked(target, self.job.net, *given, for_costs=True)[2]
            except MismatchError as error:  # The format is at fault, and not the compression.
                raise ExportError(str(error)) from error
            self._before[target.name] = notes.figures

    def expected_seconds(self) -> float:
        """Estimate the end of the run: measuring the model, then each of its files."""
        job = self.job
        inputs = job.data.validation.take(slice(job.profile.batch_size())).inputs
        (milliseconds,) = time_alternately([partial(job.net.predict, inputs)])
        test_pass = milliseconds / 1000 * len(job.data.test) / len(inputs[0])
        files = len(self.targets) if self._before else 0
        passes = 2 * (2 + files)  # The original may have to run beside each.
        return passes * test_pass + 1.1 * self._console.seconds.get("export", 0.0) + files + 1

    def write(
        self, net: Net, quantized: Quantized, folder: Path, scored: Scored, trained: bool
    ) -> tuple[dict[str, FileReport], dict[str, Scores]]:
        """Return each file's figures, or why it is not there, and the scores of those that are."""
        files: dict[str, FileReport] = {}
        work = partial(self._write_and_test, net, quantized, folder, scored, files)
        # Trained weights are slow to get again, and a run must end with some file.
        spare = [] if self._asked or SPARE in map(type, self.targets) else [SPARE()]
        with self._console.timed("export"):
            scores = work([*(spare if trained else ()), *self.targets])
            scores = scores or work([] if trained else spare)
            self.targets += [each for each in spare if each.name in files]
            written = [target for target in self.targets if target.name in scores]
            for target in (each for each in self.targets if each not in written):
                for path in (folder / name for name in (target.filename, *target.companions)):
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            for target in (each for each in written if each.timed):  # The machine is quiet now.
                files[target.name] |= self._time(target, folder) | self._load(target, folder)
        if _is_compressed(net, quantized, self.job.net):
            for target in written:
                files[target.name] |= self._damage(target, folder)
            deployed = self.deployment.target.name
            # Against the original at 8 bits, 8 bits can't be expected to gain.
            for target in (each for each in written if not each.only_integers):
                if target.name == deployed or target.asked_by:
                    self._judge_gain(target, files[target.name])
        if all("skipped" in file for file in files.values()):
            raise ExportError("No format can hold this model; the warnings above say why.")
        return files, scores

    def _write_and_test(
        self,
        net: Net,
        quantized: Quantized,
        folder: Path,
        scored: Scored,
        files: dict[str, FileReport],
        targets: Sequence[Target],
    ) -> dict[str, Scores]:
        """Add each target's figures to `files`, and return the scores of those that match."""
        tests: dict[Target, tuple[Future[Scores], Predict, bool]] = {}
        scores: dict[str, Scores] = {}
        # Writing is mostly Python and the converter, so test passes run beside it.
        with in_background() as background:
            original = background.submit(lambda: scored.original)
            for target in targets:
                try:
                    files[target.name], predict, demanded = self._write(
                        target, net, quantized, folder
                    )
                    test = background.submit(scored.of, predict, target.filename)
                    tests[target] = test, predict, demanded
                except MismatchError as error:
                    files[target.name] = {"mismatch": str(error)}
                except ExportError as error:
                    why = self._skipped.get(target.name) or self._give_up(target, error)
                    files[target.name] = {"skipped": why}
            original.result()
            wait([test for test, *_ in tests.values()])  # The examiner makes one pass at a time.
            for target, (test, predict, demanded) in tests.items():
                fault = scored.fault(predict, target.filename, test.result(), demanded)
                try:
                    given = (self.job, net, folder / target.filename, predict)
                    files[target.name] |= {} if fault else target.exporter.examine(*given)
                except MismatchError as error:
                    fault = str(error)
                if fault:
                    files[target.name] = {"mismatch": fault}
                else:
                    scores[target.name] = test.result()
                    files[target.name] = {**files[target.name], **test.result().figures()}
        return scores

    def deployed(self) -> list[Target]:
        """Return the targets that the user's flags deploy to or publish, with --deploy's first."""
        name = self.deployment.target.name if self.deployment.requested else None
        asked = (x for x in self.targets if x.name == name or x.asked_by)
        return sorted(asked, key=lambda target: target.name != name)

    def shipped(self, written: Container[str]) -> str | None:
        """Return the written target whose file users are likeliest to ship."""
        usual = self.deployment.target.name
        others = sorted(self.targets, key=lambda target: (target.name != usual, not target.timed))
        return next((x.name for x in (*self.deployed(), *others) if x.name in written), None)

    def _write(
        self, target: Target, net: Net, quantized: Quantized, folder: Path
    ) -> tuple[FileReport, Predict, bool]:
        """Return the file's figures, the file loaded again, and whether integers were demanded."""
        name, quantized = target.filename, self.deployment.calibrated(target, quantized)
        if target.name in self._skipped:
            raise ExportError(self._skipped[target.name])
        given, floats = (folder, self._inputs, quantized), self._originals / f"float-{name}"
        floats.unlink(missing_ok=True)
        try:
            predict, error, exported = write_checked(target, net, *given, float_path=floats)
        except MismatchError:
            self._export_original(target)  # If that fails too, the format is at fault.
            raise
        if floats.exists() and _shapes(net) == _shapes(self.job.net):
            floats.replace(self._originals / name)
            self._before[target.name] = {}
        self._export_original(target)
        for note in exported.notes:
            self._console.warn(f"{name}: {note}.")
        figures: FileReport = {
            "path": name,
            "largest_output_error": error,
            "bytes_before": 4 * self.job.net.model.count_params()
            if target.generates
            else size_on_disk(self._originals / name),
            "bytes": size_on_disk(folder / name),
            "activation_bits": quantized.activation_bits
            if exported.rounds_activations
            else FLOAT_BITS,
        }
        before = self._before[target.name].items()
        figures |= cast(FileReport, {f"{key}_before": x for key, x in before if key in _COMPARED})
        variant, content = self._originals / f"int8-{name}", exported.int8_variant
        variant.write_bytes(content) if content else variant.unlink(missing_ok=True)
        return figures | exported.figures, predict, exported.integers_demanded

    def _time(self, target: Target, folder: Path) -> FileReport:
        name = target.filename
        paths = (self._originals / name, folder / name, self._originals / f"int8-{name}")
        runners = [self.deployment.runner(target, path) for path in paths if path.exists()]
        before, after, *at_8_bits = time_alternately(runners)
        times: FileReport = {"latency_ms_before": before, "latency_ms": after}
        return times | {"latency_ms_at_8_bits": at_8_bits[0]} if at_8_bits else times

    def _damage(self, target: Target, folder: Path) -> FileReport:
        """This only explains a file that has passed its checks, so it must not cost the run."""
        job, path = self.job, folder / target.filename
        if job.net.model.count_params() > _MOST_WALKED:
            return {}
        try:
            with self._console.timed("evaluate"):
                layers = target.exporter.damage(job, path, job.affordable(0.005, 8, 32))
        except Exception as error:  # The user's layers may have no gradient, for one.
            self._console.say(f"The report has no damage by layer: {gist(error, 120)}")
            return {}
        return {"damage": layers} if layers else {}

    def _load(self, target: Target, folder: Path) -> FileReport:
        """Measure the loading of each file, up to its first answer."""
        paths = (self._originals / target.filename, folder / target.filename)
        before, after = (self.deployment.footprint(target, path) for path in paths)
        figures: FileReport = {"load_ms_before": before.milliseconds, "load_ms": after.milliseconds}
        if before.resident_bytes is not None and after.resident_bytes is not None:
            figures["resident_bytes_before"] = before.resident_bytes
            figures["resident_bytes"] = after.resident_bytes
        return figures

    def _judge_gain(self, target: Target, file: FileReport) -> None:
        """Warn of a file that will be deployed, if it is slower or has gained nothing."""
        size = file["bytes"] / file["bytes_before"]
        time = file["latency_ms"] / file["latency_ms_before"] if target.timed else 1.0
        shares = f"{size:.2f} of the original's bytes"
        shares += f" and {time:.2f} of its time" if target.timed else ""
        if size > _SMALLER and time > _FASTER:
            self._console.warn(f"{file['path']} gains nothing: it has {shares}. {target.advice}")
        elif time > _SLOWER and file["latency_ms"] - file["latency_ms_before"] > _NOTICED_MS:
            self._console.warn(f"{file['path']} is slower: it has {shares}. {target.advice}")

    def _give_up(self, target: Target, error: ExportError) -> str:
        deployed = self.deployment.requested and target.name == self.deployment.target.name
        if flag := "deploy" if deployed else target.asked_by:
            raise ExportError(
                f"--{flag} needs {target.filename}, which can't be written: {error}."
            ) from error
        if self._asked:
            raise ExportError(
                f"Can't write {target.filename}: {error}. Leave {target.name} out of --exports."
            ) from error
        self._console.warn(f"{target.filename} is skipped: {error}.")
        return str(error)


def _is_compressed(net: Net, quantized: Quantized, original: Net) -> bool:
    """A baseline that was only exported or trained is not expected to gain."""
    counts = (sum(np.count_nonzero(w.numpy()) for w in x.weights.values()) for x in (net, original))
    return bool(quantized.weights or next(counts) < next(counts))


def _shapes(net: Net) -> list[tuple[int, ...]]:
    return [kernel.layout.shape for kernel in find_kernels(net)[0]]
