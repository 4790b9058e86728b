"""--resume on a run that has ended gives its result again, from its folder."""

import math
import shutil
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from kerf.config import flags
from kerf.config.checks import under_plan
from kerf.config.settings import Settings
from kerf.core.devices import outside_scope
from kerf.core.errors import KerfError
from kerf.core.execution import Execution
from kerf.core.plan import Plan
from kerf.core.report import Report
from kerf.evaluation.job import Job
from kerf.learners.quantization.trimming import fit_into_bytes
from kerf.nets.decoding import joined
from kerf.nets.net import Net
from kerf.nets.opening.closing import closed
from kerf.nets.rewrite import custom_objects
from kerf.nets.untouched import global_state_kept
from kerf.reports import json_report
from kerf.reports.page import page
from kerf.reports.summary import summary
from kerf.run import folder as run_folder
from kerf.run import manifest
from kerf.run.flagfile import flagfile
from kerf.run.result import Result
from kerf.run.resuming import check_inputs
from kerf.stages.builtin_training import train_if_builtin
from kerf.stages.chain import Chain
from kerf.stages.inputs import deployment_for
from kerf.targets.registry import restore_model, restoring_files
from kerf.utils.console import Console


def finished_result(
    settings: Settings, job: Job, execution: Execution, digests: dict[str, str]
) -> Result:
    if execution.devices.worker:
        raise KerfError("The run has finished. The chief's --output_dir holds its result.")
    folder = Path(str(settings.output_dir)).expanduser()
    report, plan = json_report.read(folder / "report.json"), Plan.read(str(folder))
    check_inputs(folder, digests, report.get("digests", {}))
    restored = _restored(folder, job.net, settings.allow_code)

    def model() -> Any:
        return _rebuilt(settings, plan, report, job) if restored is None else restored

    return Result(model, plan, report, partial(_copy, settings, report), summary, page)


def _restored(folder: Path, original: Net, allow_code: bool) -> Any:
    """Return the model from a file that holds it, or None if the run exported no such file."""
    objects = custom_objects((original.origin.net if original.origin else joined(original)).model)
    paths = [path for name in restoring_files() if (path := folder / name).is_file()]
    for path in paths:
        # An earlier Keras may refuse a later one's own file, and still read the next.
        with nullcontext() if path is paths[-1] else suppress(KerfError):
            return restore_model(path, objects, allow_code)
    return None


def _rebuilt(settings: Settings, plan: Plan, report: Report, job: Job) -> Any:
    """Apply the run's plan again, which gives its weights wherever a run repeats."""
    folder, settings = settings.output_dir, under_plan(settings, plan)
    execution = Execution(Console(settings.quiet))
    execution.console.say(f"No file in {folder} holds a Keras model, so its plan is applied again.")

    def rebuild() -> Any:
        with global_state_kept():
            train_if_builtin(settings, job, execution)
            deployment = deployment_for(settings, job, execution)
            compressed = Chain(settings, plan, job, deployment, execution).run().compressed
            fit_into_bytes(job, compressed, deployment)
            net = compressed.net
            if not _is_the_result(net, job, report):
                raise KerfError(
                    f"No file in {folder} holds a Keras model, and its plan gives other weights "
                    "here than it gave that run, as after a --time_limit or on another processor. "
                    f"Start a run with --plan {folder} and no --resume, and let it export one of "
                    f"{' and '.join(restoring_files())}."
                )
            return closed(net)

    return outside_scope(rebuild)


def _is_the_result(net: Net, job: Job, report: Report) -> bool:
    """A report of version 1 has no digest, and its solvers were others, so its metric must do."""
    if digest := report["digests"].get("result"):
        return net.digest() == digest
    metric = job.evaluate(net.predict, job.data.test)
    return math.isclose(metric, report["after"]["metric"], rel_tol=0.01)


def _copy(settings: Settings, report: Report, folder: Path, overwrite: bool) -> None:
    """The flags' paths start from the new folder, and an old page loses its pictured sample."""
    source = Path(str(settings.output_dir)).expanduser()
    stored = flags.parse([f"--flagfile={source / 'flags.txt'}"])
    texts = {"flags.txt": flagfile(stored, folder), "report.json": json_report.to_json(report)}
    texts |= {} if stored.include_samples else {"report.html": page(report)}
    with run_folder.claimed(folder):
        run_folder.check_destination(folder, overwrite, settings)
        with run_folder.staged(folder) as draft:
            for name in manifest.written(source) - texts.keys():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / name, draft / name)
            run_folder.write_texts(draft, texts)
