"""A run has four steps: prepare, fit, finalize and export. `run` takes all of them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import tensorflow as tf

from kerf.commands.sweep import sweep
from kerf.config import targets
from kerf.config.checks import UserObjects
from kerf.config.settings import Settings
from kerf.core.devices import outside_scope
from kerf.core.errors import KerfError
from kerf.core.execution import Execution
from kerf.core.plan import Plan
from kerf.core.tensors import full_float32
from kerf.evaluation.job import Job
from kerf.learners.quantization.trimming import fit_into_bytes
from kerf.learners.weight_sparse.stages import refit_masks
from kerf.nets.untouched import global_state_kept
from kerf.recovery.fine_tuning import RecoveryOptions, optimizer_for_labels
from kerf.recovery.optimizer import Optimizer
from kerf.recovery.prepared import PreparedModel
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
from kerf.stages.chain import Chain, Compression, check_finite
from kerf.stages.drop_search import run_within_drop
from kerf.stages.inputs import deployment_for, digests, load_inputs, without_padding
from kerf.stages.own_loop import handed_over
from kerf.utils.allocator import give_back
from kerf.utils.console import Console
from kerf.utils.text import gist

T = TypeVar("T")


def run(objects: UserObjects, settings: Settings, plan: Plan | None, console: Console) -> Result:
    """Run settings and a plan that `config.checks.resolve` has passed."""

    def whole() -> Result:
        with _own_folder(settings):
            completed, job, execution, inputs = _loaded(objects, settings, console)
            if execution.devices.share(is_finished(settings)):
                return finished_result(completed, job, execution, inputs)
            if settings.output_dir:
                check_room_for_preprocessor(job.net, Path(settings.output_dir).expanduser())
            execution = replace(execution, checkpoint=open_checkpoint(completed, inputs, console))
            exports = _exports(completed, job, execution)
            with _nothing_kept_if_refused(execution, settings.resume):
                trained = _prepare_and_fit(completed, plan, exports, own_loop=False).prepared
            give_back()
            return _finalize_and_export(completed, trained, exports, inputs)

    with objects.clock.listening():
        return _guarded(whole)


def prepare(
    objects: UserObjects, settings: Settings, plan: Plan | None, console: Console
) -> PreparedModel:
    """Take the first step alone, for a user who trains the model."""

    def first() -> tuple[PreparedModel, Optimizer, Job, Settings]:
        completed, job, execution, _ = _loaded(objects, settings, console)
        found = _prepare_and_fit(
            completed, plan, _exports(completed, job, execution), own_loop=True
        )
        given = (found.compressed, found.prepared, settings.pick(RecoveryOptions))
        return found.prepared, optimizer_for_labels(found.job, *given), job, completed

    with global_state_kept():  # The model that the user gets belongs to the strategy in scope.
        return handed_over(*_guarded(first), objects)


def finalize(
    prepared: PreparedModel, objects: UserObjects, settings: Settings, console: Console
) -> Result:
    """Take the third step alone, on a copy, so that the user can train on."""

    def third() -> Result:
        completed, job, execution, inputs = _loaded(objects, settings, console)
        own = prepared.copy(job.net)
        check_finite("Training", job.net, own.compressed(job.net).net, "Try a lower learning rate.")
        refit_masks(job, execution, own, 1.0, is_last=True)
        own.settle()
        own.parts.about |= {"recovery": {"steps": int(own.step.numpy()), "kept": True}}
        return _finalize_and_export(completed, own, _exports(completed, job, execution), inputs)

    return _guarded(third)


def _guarded(work: Callable[[], T]) -> T:
    def guarded() -> T:
        with global_state_kept(), explained(), full_float32():
            return work()

    return outside_scope(guarded)


def _loaded(
    objects: UserObjects, settings: Settings, console: Console
) -> tuple[Settings, Job, Execution, dict[str, str]]:
    """The last are the digests of the inputs."""
    with console.timed("load"):
        completed, job, execution = load_inputs(objects, settings, console)
        inputs = {**digests(job), "task": task_digest(job)}
        return completed, without_padding(job), execution, inputs


def _exports(settings: Settings, job: Job, execution: Execution) -> Exports:
    deployment = deployment_for(settings, job, execution)
    return Exports(job, targets.exported(settings), bool(settings.exports), deployment)


def _prepare_and_fit(
    settings: Settings, plan: Plan | None, exports: Exports, own_loop: bool
) -> Compression:
    job, execution = exports.job, exports.deployment.execution
    console, clock = execution.console, execution.clock
    with console.timed("load"):
        chain = Chain(settings, plan, job, exports.deployment, execution, own_loop)
    console.say(describe_job(job))
    train_if_builtin(settings, job, execution)
    if settings.output_dir:
        chain.before_long_work = exports.try_original
    if settings.time_limit:
        chain.before_long_work()
        clock.reserve = exports.expected_seconds()
    clock.has_result = True
    found = chain.run() if chain.first.budgets.max_drop is None else run_within_drop(chain)
    points, plans = sweep(chain, settings.sweep_points) if settings.sweep and not plan else ([], {})
    texts = {path: each.to_json() for path, each in {"plan.json": found.plan, **plans}.items()}
    if agents := chain.searcher.agents:
        texts[experience.FILE] = experience.agents_to_json(agents)
    record = {"stages": found.stages, "recovery": found.recovery, "sweep": points, "texts": texts}
    found.prepared.parts.about |= record
    if stages := ", ".join(clock.shortened):
        can_resume = clock.interrupted and settings.output_dir
        console.warn(
            f"{'Ctrl-C' if clock.interrupted else '--time_limit'} shortened these stages: "
            f"{stages}. The result is the best so far.{' --resume goes on.' if can_resume else ''}"
        )
    return found


def _finalize_and_export(
    settings: Settings, prepared: PreparedModel, exports: Exports, inputs: dict[str, str]
) -> Result:
    """Without an --output_dir, the export waits for `Result.export`."""
    job, deployment, about = exports.job, exports.deployment, deepcopy(prepared.parts.about)
    compressed, execution = prepared.compressed(job.net), deployment.execution
    with execution.console.timed("evaluate"):
        if trimmed := fit_into_bytes(job, compressed, deployment):
            about["stages"][-1]["trimmed"] = trimmed
        scored = Scored(job, compressed.net, execution)
        report = make_report(job, compressed, about["stages"], about["recovery"], deployment)
    report["digests"], report["sweep"] = {**inputs, "result": scored.digest}, about["sweep"]
    result = Outcome(settings, compressed, report, about["texts"], exports, scored).finish()
    execution.devices.share(None)  # A worker that left early would look lost to the others.
    if (over := time.perf_counter() - execution.clock.end) > 1:
        execution.console.warn(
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
