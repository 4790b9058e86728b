"""The steps of a run: units, calibrate and search, apply, recover, export."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kerf import run_folder
from kerf.core.errors import KerfError
from kerf.core.plan import Plan, Stage
from kerf.core.result import Result
from kerf.core.settings import Settings
from kerf.costs import Costs
from kerf.exporting import Exports
from kerf.inputs import is_builtin, make_job
from kerf.learners.base import SearchingLearner
from kerf.learners.full_prec import train_builtin
from kerf.learners.recovery import recover
from kerf.learners.registry import find_learner
from kerf.reporting import describe_job, make_report
from kerf.reports.json_report import to_json
from kerf.reports.summary import summary
from kerf.rl_agents.problem import Problem, Trial
from kerf.rl_agents.rl_helper import RLHelper
from kerf.rl_agents.searches import SEARCHES
from kerf.utils.console import Console
from kerf.verdicts import judge_files


def run(model: Any, data: Any, settings: Settings, plan: Plan | None, console: Console) -> Result:
    """`settings` and `plan` come from `request.resolve`."""
    with console.timed("load"):
        job = make_job(model, data, settings, console)
        settings, entry = job.settings, find_learner(str(settings.learner))
        costs = Costs(job)
        learner = entry.load()(job, costs)
        levels = dict(plan.stages[0].levels) if plan else learner.fixed_levels()
        learner.check(levels)
    console.say(describe_job(job))
    if is_builtin(settings):
        with console.timed("train"):
            train_builtin(job)
    exports = Exports(job)
    if settings.output_dir:
        exports.try_original()

    trials: Sequence[Trial] = ()
    if plan is None and entry.searching(settings):
        with console.timed("search"):
            problem = search(learner)
            levels, trials = learner.levels(problem.best.choice), list(problem.trials.values())
    with console.timed("apply"):
        compressed = learner.apply(levels)
    with console.timed("recover"):
        wanted = entry.fine_tunes or settings.finetune_steps
        recovery = recover(learner.source, compressed) if wanted else {"steps": 0}

    options = {name: getattr(settings, name) for name in entry.options}
    applied = Plan((Stage(str(settings.learner), options, levels),))
    with console.timed("evaluate"):
        report = make_report(learner, compressed, levels, trials, recovery)

    def export(folder: Path, overwrite: bool) -> None:
        run_folder.check_destination(folder, overwrite, settings)
        with run_folder.staged(folder) as draft:
            report["files"] = exports.write(compressed.net, compressed.quantized(job), draft)
            judge_files(job, report)
            if table := costs.used():
                table.write(draft / "latency.json")
                costs.confirm(report)
            (draft / "plan.json").write_text(applied.to_json(), "utf-8")
            (draft / "flags.txt").write_text(run_folder.flagfile(settings), "utf-8")
            (draft / "report.json").write_text(to_json(report), "utf-8")

    result = Result(compressed.net.model, applied, report, export, summary)
    if settings.output_dir:
        result.export(settings.output_dir, overwrite=settings.overwrite)
    return result


def measure_latency(settings: Settings, console: Console) -> None:
    """Time the model's layers on this machine, and write the table for use on another."""
    job = make_job(None, None, settings, console)
    costs = Costs(job)
    find_learner("channel-pruned").load()(job, costs)
    table, path = costs.used(), Path(str(settings.measure_latency)).expanduser()
    assert table is not None
    try:
        table.write(path)
    except OSError as error:
        raise KerfError(f"Can't write {path}: {error.strerror}.") from error


def search(learner: SearchingLearner) -> Problem:
    job = learner.job
    problem = Problem(
        RLHelper(learner.space),
        learner.divergence,
        learner.errors,
        learner.rankings,
        job.rollouts,
        job.settings,
        job.console,
    )
    SEARCHES[job.settings.search](problem)
    return problem
