"""The end of a run: its folder, and the `Result` that the caller gets."""

import shutil
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from kerf.config.settings import Settings
from kerf.core.devices import outside_scope
from kerf.core.errors import KerfError
from kerf.core.plan import Plan
from kerf.costs import Costs
from kerf.evaluation.subject import Job
from kerf.learners.base import Compressed
from kerf.nets.loading import load_model
from kerf.nets.rewrite import custom_objects
from kerf.nets.untouched import global_state_kept
from kerf.reports import json_report
from kerf.reports.feature_maps import feature_maps
from kerf.reports.page import Maps, page
from kerf.reports.summary import summary
from kerf.reports.tensorboard import write_curves
from kerf.run import folder as run_folder
from kerf.run.exports import Exports
from kerf.run.result import Result
from kerf.run.resuming import check_inputs
from kerf.run.verdicts import judge_files, judge_model
from kerf.targets.packed.exporter import load as load_packed
from kerf.targets.serving import publishing as serving


@dataclass
class Outcome:
    job: Job
    compressed: Compressed
    plan: Plan
    report: dict[str, Any]
    texts: dict[str, str]
    """The files that don't depend on the export, by path."""
    exports: Exports
    costs: Costs
    folder: Path | None = None
    """The latest export's."""
    published: Path | None = None

    def finish(self) -> Result:
        job, settings = self.job, self.job.settings
        if settings.output_dir:
            self._write(Path(settings.output_dir).expanduser())
        else:
            judge_model(job, self.report)
        unfinished = job.clock.interrupted and bool(job.clock.shortened)
        if settings.serving_dir and (unfinished or self.report["unmet"]):
            why = "was interrupted" if unfinished else "missed its budget"
            job.console.warn(f"--serving_dir gets no version from a run that {why}.")
        elif settings.serving_dir and self.folder:
            directory = Path(settings.serving_dir).expanduser()
            self.published = serving.publish(self.folder / "serving/1", directory)
        job.checkpoint.close(keep=unfinished)
        model = self.compressed.net.model
        return Result(model, self.plan, self.report, self._export, self._summary, self._page)

    def _export(self, folder: Path, overwrite: bool) -> None:
        def export() -> None:
            with global_state_kept():
                self._write(folder)

        if not self.job.devices.worker:
            run_folder.check_destination(folder, overwrite, self.job.settings)
            outside_scope(export)

    def _write(self, folder: Path) -> None:
        job, net, report = self.job, self.compressed.net, self.report
        with run_folder.staged(folder) as draft:
            report["files"] = self.exports.write(net, self.compressed.quantized(job), draft)
            if table := self.costs.used():
                table.write(draft / "latency.json")
            judge_files(job, report, table is None or self.costs.is_local)
            if job.settings.tensorboard:
                write_curves(draft / "tensorboard", report)
            texts = {
                **self.texts,
                "flags.txt": run_folder.flagfile(job.settings),
                "report.html": self._page(report),
                "report.json": json_report.to_json(report),
            }
            if (draft / "serving").exists():
                texts[serving.REQUEST] = serving.sample_request(net.inputs)
            for name, text in texts.items():
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_text(text, "utf-8", "backslashreplace")
        self.folder = folder

    def _summary(self, report: dict[str, Any]) -> str:
        parts = [summary(report)]
        if self.published:
            parts.append(f"Added version {self.published.name} to --serving_dir.")
        if self.folder and (self.folder / "serving").exists():
            directory = self.published.parent if self.published else self.folder / "serving"
            parts.append(
                serving.commands(report["model"], directory, self.folder / serving.REQUEST)
            )
        return "\n\n".join(parts)

    def _page(self, report: dict[str, Any]) -> str:
        return page(report, self._maps)

    @cached_property
    def _maps(self) -> list[Maps]:
        return feature_maps(self.job, self.compressed.net)


def finished_result(job: Job, digests: dict[str, str]) -> Result:
    """What --resume gives for a run that had already ended."""
    if job.devices.worker:
        raise KerfError("The run has finished. The chief's --output_dir holds its result.")
    settings, objects = job.settings, custom_objects(job.net.model)
    folder = Path(str(settings.output_dir)).expanduser()
    report = json_report.read(folder / "report.json")
    check_inputs(folder, digests, report.get("digests", {}))
    model = None
    if (folder / "model.keras").is_file():
        model = load_model(folder / "model.keras", objects, settings.allow_code)
    elif (folder / "model.kerf").is_file():
        model = load_packed(folder, custom_objects=objects, allow_code=settings.allow_code)
    return Result(model, Plan.read(folder), report, partial(_copy, settings), summary, page)


def _copy(settings: Settings, folder: Path, overwrite: bool) -> None:
    source = Path(str(settings.output_dir)).expanduser()
    run_folder.check_destination(folder, overwrite, settings)
    with run_folder.staged(folder) as draft:
        for path in filter(Path.exists, (source / name for name in run_folder.FILES)):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, draft / path.name)
