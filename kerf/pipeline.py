"""A run loads its inputs, plans, applies the plan, recovers, and exports what it has made."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import tensorflow as tf

from kerf.commands.sweep import sweep
from kerf.config import targets
from kerf.config.checks import UserObjects
from kerf.config.settings import Settings
from kerf.core.devices import outside_scope
from kerf.core.errors import KerfError
from kerf.core.execution import Execution
from kerf.core.plan import Plan
from kerf.evaluation.job import Job
from kerf.nets.untouched import global_state_kept
from kerf.rl_agents import experience
from kerf.run.exports import Exports
from kerf.run.finished import finished_result
from kerf.run.folder import check_destination, claimed
from kerf.run.outcome import Outcome, check_room_for_preprocessor
from kerf.run.report import describe_job, make_report
from kerf.run.result import Result
from kerf.run.resuming import is_finished, open_checkpoint
from kerf.run.scoring import Scored
from kerf.run.task_digest import task_digest
from kerf.stages.builtin_training import train_if_builtin
from kerf.stages.chain import Chain
from kerf.stages.drop_search import run_within_drop
from kerf.stages.inputs import deployment_for, digests, load_inputs, without_padding
from kerf.utils.console import Console
from kerf.utils.text import gist


def run(objects: UserObjects, settings: Settings, plan: Plan | None, console: Console) -> Result:
    """Run settings and a plan that `config.checks.resolve` has passed."""

    def whole() -> Result:
        with global_state_kept(), explained(), _own_folder(settings):
            with console.timed("load"):
                completed, job, execution = load_inputs(objects, settings, console)
                inputs = {**digests(job), "task": task_digest(job)}
                job = without_padding(job)
            if execution.devices.share(is_finished(settings)):
                return finished_result(completed, job, execution, inputs)
            if settings.output_dir:
                check_room_for_preprocessor(job.net, Path(settings.output_dir).expanduser())
            execution = replace(execution, checkpoint=open_checkpoint(completed, inputs, console))
            return _compress(completed, plan, job, execution, inputs)

    with objects.clock.listening():
        return outside_scope(whole)


def _compress(
    settings: Settings,
    plan: Plan | None,
    job: Job,
    execution: Execution,
    inputs: dict[str, str],
) -> Result:
    console, clock = execution.console, execution.clock
    deployment = deployment_for(settings, job, execution)
    exports = Exports(job, targets.exported(settings), bool(settings.exports), deployment)
    with _nothing_kept_if_refused(execution, settings.resume):
        with console.timed("load"):
            # An opened net has other units than the first release's checkpoints know.
            own = execution.section("opened" if job.net.origin else "")
            chain = Chain(settings, plan, job, deployment, own)
        console.say(describe_job(job))
        train_if_builtin(settings, job, execution)
        if settings.output_dir:
            exports.try_original()
        if settings.time_limit:
            clock.reserve = exports.expected_seconds()
        clock.has_result = True
        searches_by_drop = chain.first.budgets.max_drop is not None
        compression = run_within_drop(chain) if searches_by_drop else chain.run()
    points, plans = sweep(chain, settings.sweep_points) if settings.sweep and not plan else ([], {})
    texts = {
        path: each.to_json() for path, each in {"plan.json": compression.plan, **plans}.items()
    }
    texts |= {experience.FILE: experience.agents_to_json(chain.agents)} if chain.agents else {}
    if stages := ", ".join(clock.shortened):
        can_resume = clock.interrupted and settings.output_dir
        console.warn(
            f"{'Ctrl-C' if clock.interrupted else '--time_limit'} shortened these stages: "
            f"{stages}. The result is the best so far.{' --resume goes on.' if can_resume else ''}"
        )

    compressed = compression.compressed
    with console.timed("evaluate"):
        scored = Scored(job, compressed.net, execution)
        report = make_report(
            job, compressed, compression.stages, compression.recovery, deployment, scored
        )
    report["digests"], report["sweep"] = {**inputs, "result": scored.digest}, points
    outcome = Outcome(settings, compressed, compression.plan, report, texts, exports, scored)
    result = outcome.finish()
    execution.devices.share(None)  # A worker that left early would look lost to the others.
    if (over := time.perf_counter() - clock.end) > 1:
        console.warn(
            f"The run took {over:.0f} s more than --time_limit. Loading, calibrating, one plan "
            "and the exports can't be shortened; fewer --exports or test samples would help."
        )
    return result


@contextmanager
def _own_folder(settings: Settings) -> Iterator[None]:
    if not settings.output_dir or is_finished(settings):
        yield
        return
    with claimed(folder := Path(settings.output_dir).expanduser()):
        if not settings.resume:  # Another run may have come and gone since the first check.
            check_destination(folder, settings.overwrite, settings)
        yield


@contextmanager
def _nothing_kept_if_refused(execution: Execution, resumed: bool) -> Iterator[None]:
    """The user will change a flag, and shouldn't then need --overwrite."""
    try:
        yield
    except KerfError:
        execution.checkpoint.close(keep=resumed)
        raise


@contextmanager
def explained() -> Iterator[None]:
    """Turn the failures of the machine into messages that say what to do."""
    try:
        yield
    except OSError as error:
        raise KerfError(
            f"Can't use {error.filename or 'a temporary file'}: {error.strerror or error}. Put "
            "that right, and pass --resume to go on."
        ) from error
    except (tf.errors.UnavailableError, tf.errors.AbortedError) as error:
        raise KerfError(
            f"A worker was lost ({gist(error, 120)}). Start all of them again with --resume."
        ) from error
    except (MemoryError, tf.errors.ResourceExhaustedError) as error:
        raise KerfError(
            f"The memory ran out ({gist(error, 120)}). Try a smaller --batch_size."
        ) from error
