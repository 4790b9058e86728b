"""A run ends in its folder, and in the `Result` that the caller gets."""

import shutil
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from kerf.config.settings import Settings
from kerf.core.budgets import Budgets
from kerf.core.devices import outside_scope
from kerf.core.errors import KerfError
from kerf.core.execution import Execution
from kerf.core.plan import Plan
from kerf.core.report import Report
from kerf.evaluation.subject import Subject
from kerf.nets.hub.tasks import PREPROCESSOR, save_preprocessor
from kerf.nets.net import Net
from kerf.nets.opening.closing import closed
from kerf.nets.rewrite import custom_objects
from kerf.nets.untouched import global_state_kept
from kerf.recovery.compressed import Compressed
from kerf.reports import json_report
from kerf.reports.feature_maps import feature_maps
from kerf.reports.page import Maps, page
from kerf.reports.summary import summary
from kerf.reports.tensorboard import write_curves
from kerf.run import folder as run_folder
from kerf.run import manifest
from kerf.run.exports import Exports
from kerf.run.flagfile import flagfile
from kerf.run.result import Result
from kerf.run.resuming import check_inputs
from kerf.run.verdicts import Verdicts
from kerf.targets.registry import restore_model, restoring_files


@dataclass
class Outcome:
    settings: Settings
    compressed: Compressed
    plan: Plan
    report: Report
    texts: dict[str, str]
    """These files, by path, don't depend on the export."""
    exports: Exports
    folder: Path | None = None
    """This is the latest export's."""

    def __post_init__(self) -> None:
        self._execution, budgets = self.exports.deployment.execution, self.settings.pick(Budgets)
        self._verdicts = Verdicts(self.report, budgets, self._execution.console)

    def finish(self) -> Result:
        clock, console = self._execution.clock, self._execution.console
        if self.settings.output_dir:
            self._write(Path(self.settings.output_dir).expanduser())
        else:
            self._verdicts.judge_model()
        unfinished = clock.interrupted and bool(clock.shortened)
        for target in (each for each in self.exports.targets if each.required_by):
            if unfinished or self.report["unmet"]:
                why = "was interrupted" if unfinished else "missed its budget"
                console.warn(f"--{target.required_by} gets no version from a run that {why}.")
            elif self.folder:
                target.publish(self.folder)
        self._execution.checkpoint.close(keep=unfinished)
        model = closed(self.compressed.net)
        return Result(model, self.plan, self.report, self._export, self._summary, self._page)

    def _export(self, folder: Path, overwrite: bool) -> None:
        def export() -> None:
            with global_state_kept():
                self._write(folder)

        if not self._execution.devices.worker:
            with run_folder.claimed(folder):
                run_folder.check_destination(folder, overwrite, self.settings)
                outside_scope(export)

    def _write(self, folder: Path) -> None:
        report, deployment = self.report, self.exports.deployment
        check_room_for_preprocessor(self.compressed.net, folder)
        with run_folder.staged(folder) as draft:
            if origin := self.compressed.net.origin:
                save_preprocessor(origin.preprocessor, draft)
            quantized = self.compressed.quantized(self.exports.subject)
            report["files"] = self.exports.write(self.compressed.net, quantized, draft)
            if table := deployment.used():
                table.write(draft / "latency.json")
            deployed = deployment.target.name if deployment.requested else None
            self._verdicts.judge_files(deployed, table is None or deployment.is_local)
            if self.settings.tensorboard:
                write_curves(draft / "tensorboard", report)
            texts = {
                **self.texts,
                "flags.txt": flagfile(self.settings),
                "report.html": self._page(report),
                "report.json": json_report.to_json(report),
            }
            for name, text in texts.items():
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_text(text, "utf-8", "backslashreplace")
        self.folder = folder

    def _summary(self, report: Report) -> str:
        parts = [summary(report)]
        for target in self.exports.targets:
            if self.folder and "path" in report["files"].get(target.name, {}):
                parts += target.instructions(report["model"], self.folder)
        return "\n\n".join(parts)

    def _page(self, report: Report) -> str:
        return page(report, self._maps)

    @cached_property
    def _maps(self) -> list[Maps]:
        return feature_maps(self.exports.subject, self.compressed.net)


def check_room_for_preprocessor(net: Net, folder: Path) -> None:
    if net.origin and net.origin.preprocessor:
        run_folder.check_free(folder, [PREPROCESSOR])


def finished_result(
    settings: Settings, subject: Subject, execution: Execution, digests: dict[str, str]
) -> Result:
    """Return what --resume gives for a run that had already ended."""
    if execution.devices.worker:
        raise KerfError("The run has finished. The chief's --output_dir holds its result.")
    folder, origin = Path(str(settings.output_dir)).expanduser(), subject.net.origin
    objects = custom_objects((origin.net if origin else subject.net).model)
    report = json_report.read(folder / "report.json")
    check_inputs(folder, digests, report.get("digests", {}))
    model, paths = None, [path for name in restoring_files() if (path := folder / name).is_file()]
    for path in paths:
        # An earlier Keras may refuse a later one's own file, and still read the next.
        with nullcontext() if path is paths[-1] else suppress(KerfError):
            model = restore_model(path, objects, settings.allow_code)
            break
    return Result(model, Plan.read(folder), report, partial(_copy, settings), summary, page)


def _copy(settings: Settings, folder: Path, overwrite: bool) -> None:
    source = Path(str(settings.output_dir)).expanduser()
    with run_folder.claimed(folder):
        run_folder.check_destination(folder, overwrite, settings)
        with run_folder.staged(folder) as draft:
            for name in manifest.written(source):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / name, draft / name)
