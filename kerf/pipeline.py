"""The steps of a run: units, calibrate and search, apply, recover, export."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tensorflow as tf

from kerf.commands.inspect import inspection
from kerf.commands.sweep import sweep
from kerf.config.checks import UserObjects
from kerf.config.settings import Settings
from kerf.core.devices import outside_scope
from kerf.core.errors import KerfError
from kerf.core.plan import Plan
from kerf.costs import Costs
from kerf.evaluation.subject import Job
from kerf.learners.channel_pruned.costs import Timings
from kerf.learners.full_prec import train_builtin
from kerf.learners.quantization.budgets import WIDTHS
from kerf.learners.registry import AUTO
from kerf.nets.channels.coupling import Coupling
from kerf.nets.untouched import global_state_kept
from kerf.rl_agents import experience
from kerf.run.exports import Exports
from kerf.run.outcome import Outcome, finished_result
from kerf.run.report import describe_job, make_report
from kerf.run.result import Result
from kerf.run.resuming import is_finished, open_checkpoint
from kerf.stages.chain import Chain
from kerf.stages.drop_search import run_auto
from kerf.stages.inputs import digests, is_builtin, make_job
from kerf.utils.console import Console
from kerf.utils.text import gist


def run(given: UserObjects, settings: Settings, plan: Plan | None, console: Console) -> Result:
    """`settings` and `plan` come from `request.resolve`."""

    def whole() -> Result:
        with global_state_kept(), _explained():
            with console.timed("load"):
                job = make_job(given, settings, console)
                inputs = digests(job)
            if job.devices.share(is_finished(settings)):
                return finished_result(job, inputs)
            checkpoint = open_checkpoint(job.settings, inputs, console)
            return _compress(job.with_fields(checkpoint=checkpoint), plan, inputs)

    with given.clock.listening():
        return outside_scope(whole)


def _compress(job: Job, plan: Plan | None, inputs: dict[str, str]) -> Result:
    settings, console = job.settings, job.console
    costs, exports = Costs(job), Exports(job)
    with _nothing_kept_if_refused(job):
        with console.timed("load"):
            chain = Chain(job, costs, plan)
        console.say(describe_job(job))
        _train_if_builtin(job)
        if settings.output_dir:
            exports.try_original()
        if settings.time_limit:
            job.clock.reserve = exports.expected_seconds()
        job.clock.has_result = True
        made = run_auto(chain) if settings.learner == AUTO else chain.run()
    texts = {experience.FILE: experience.agents_to_json(chain.agents)} if chain.agents else {}
    points, plans = sweep(chain) if settings.sweep and plan is None else ([], {})
    texts |= {path: each.to_json() for path, each in {"plan.json": made.plan, **plans}.items()}
    _say_what_was_cut(job)

    with console.timed("evaluate"):
        report = make_report(job, made.compressed, made.stages, made.recovery)
    report |= {"digests": inputs, "sweep": points}
    result = Outcome(job, made.compressed, made.plan, report, texts, exports, costs).finish()
    job.devices.share(None)  # A worker that left early would look lost to the others.
    if (over := time.perf_counter() - job.clock.end) > 1:
        console.warn(
            f"The run took {over:.0f} s more than --time_limit. Loading, calibrating, one plan "
            "and the exports can't be shortened; fewer --exports or test samples would help."
        )
    return result


def _train_if_builtin(job: Job) -> None:
    if is_builtin(job.settings):
        with job.console.timed("train"):
            train_builtin(job)


def _say_what_was_cut(job: Job) -> None:
    if stages := ", ".join(job.clock.shortened):
        can_resume = job.clock.interrupted and job.settings.output_dir
        job.console.warn(
            f"{'Ctrl-C' if job.clock.interrupted else '--time_limit'} shortened these stages: "
            f"{stages}. The result is the best so far.{' --resume goes on.' if can_resume else ''}"
        )


@contextmanager
def _nothing_kept_if_refused(job: Job) -> Iterator[None]:
    """The user will change a flag, and shouldn't then need --overwrite."""
    try:
        yield
    except KerfError:
        job.checkpoint.close(keep=job.settings.resume)
        raise


@contextmanager
def _explained() -> Iterator[None]:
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


def inspect(settings: Settings, console: Console) -> str:
    with _explained():
        job = make_job(UserObjects(), settings, console)
        _train_if_builtin(job)
        return inspection(job)


def measure_latency(settings: Settings, console: Console) -> None:
    """Time the model's layers on this machine, and write the table for use on another."""
    with _explained():
        job = make_job(UserObjects(), settings, console)
        costs = Costs(job)
        Chain(job, costs, None)
        if job.settings.deploy == "litert":  # What `auto` goes by.
            coupling = Coupling(job.net, job.left_alone)
            for bits in WIDTHS["litert"]:
                Timings(job, coupling, costs, bits)
    table, path = costs.used(), Path(str(settings.measure_latency)).expanduser()
    assert table is not None
    try:
        table.write(path)
    except OSError as error:
        raise KerfError(f"Can't write {path}: {error.strerror}.") from error
