"""Completes and checks the settings as a whole, before TensorFlow is loaded."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kerf.core.clock import Clock
from kerf.core.cluster import number_from_environment, number_in
from kerf.core.errors import KerfError
from kerf.core.plan import Plan
from kerf.core.quantized import FLOAT_BITS
from kerf.core.settings import AGENT, BUDGET, DEFAULTS, OPTIONS, QUANTIZATION, SEARCH, Settings
from kerf.learners.registry import DEFAULT, LEARNERS, Entry, find_learner
from kerf.resuming import check_unchanged, resumed
from kerf.run_folder import check_destination
from kerf.serving import check_model_directory
from kerf.utils.console import Console


@dataclass(frozen=True)
class Given:
    """The objects that a caller in Python passes. Where one is None, the settings name it."""

    model: Any = None
    data: Any = None
    objects: Mapping[str, Any] = field(default_factory=dict)
    strategy: Any = None
    clock: Clock = field(default_factory=Clock)


def resolve(settings: Settings, console: Console, given: Given) -> tuple[Settings, Plan | None]:
    """The settings with the learner filled in, and the plan that they name, if any."""
    if settings.time_limit:
        given.clock.end = console.started + settings.time_limit
    earlier = None
    if settings.resume:
        settings, earlier = resumed(settings, given.model is not None)
    settings, plan = _completed(settings, console)
    if earlier is not None:
        check_unchanged(settings, earlier)
    if not is_chief(settings, given):
        return dataclasses.replace(settings, output_dir=None, serving_dir=None), plan
    if settings.output_dir and earlier is None:
        check_destination(Path(settings.output_dir).expanduser(), settings.overwrite, settings)
    if settings.serving_dir:
        if "serving" not in (settings.exports or ["serving"]):
            raise KerfError("--serving_dir takes the serving export, which --exports leaves out.")
        check_model_directory(Path(settings.serving_dir).expanduser())
    return settings, plan


def is_chief(settings: Settings, given: Given) -> bool:
    if settings.strategy == "multi-worker":
        return not number_from_environment()
    return not number_in(given.strategy)


def _completed(settings: Settings, console: Console) -> tuple[Settings, Plan | None]:
    if settings.measure_latency:
        settings = _for_measuring(settings)
    plan = Plan.read(Path(settings.plan).expanduser()) if settings.plan else None
    if plan is not None:
        settings = _with_plan(settings, plan)
    name = settings.learner or DEFAULT
    entry = find_learner(name)
    for budget in settings.changed(BUDGET):
        if budget not in entry.budgets:
            takes = " or ".join(f"--{other}" for other in entry.budgets) or "no budget"
            owners = " or ".join(key for key, other in LEARNERS.items() if budget in other.budgets)
            raise KerfError(f"--{budget} is a budget for {owners}; {name} takes {takes}.")
    groups = {other.group for other in LEARNERS.values()} - {entry.group}
    idle = dict.fromkeys(settings.changed(*groups), f"it is not for {name}")
    if entry.group == QUANTIZATION:
        settings = _for_quantizing(settings, entry, idle)
    if plan is not None:
        idle |= dict.fromkeys(settings.changed(SEARCH, AGENT, BUDGET), "--plan sets every level")
        no_budgets: dict[str, Any] = dict.fromkeys(entry.budgets)
        settings = dataclasses.replace(settings, **no_budgets)
    elif not entry.searching(settings):
        why = "one width leaves nothing to search" if entry.fixed else f"{name} doesn't search"
        idle |= dict.fromkeys(settings.changed(SEARCH, AGENT), why)
    elif settings.search != "ddpg":
        unused = [*settings.changed(AGENT), *(["rollouts"] if settings.rollouts else [])]
        idle |= dict.fromkeys(unused, f"--search {settings.search} has no agent")
    if settings.latency_table and not settings.keep_latency:
        idle["latency_table"] = "it serves --keep_latency"
    idle.pop("plan", None)
    if entry.budgets:
        idle.pop("score_samples", None)  # They also judge the refit and the fine-tuning.
    settings = _with_deploy(settings)
    for flag, reason in idle.items():
        console.warn(f"--{flag} has no effect: {reason}.")
    return dataclasses.replace(settings, learner=name), plan


def _for_quantizing(settings: Settings, entry: Entry, idle: dict[str, str]) -> Settings:
    """Adds the flags that have no effect to `idle`."""
    if settings.weight_bits and entry.searching(settings):
        raise KerfError(
            "--weight_bits gives every layer one width, and --average_bits and --max_bytes search "
            "for each layer's own. Give one kind."
        )
    buckets = settings.granularity == "bucket" and "granularity" in entry.options
    for flag in {"granularity", "bucket_size"}.intersection(settings.changed(QUANTIZATION)):
        if flag not in entry.options:
            idle[flag] = "a codebook serves a whole layer"
        elif flag == "bucket_size" and not buckets:
            idle[flag] = "it serves --granularity bucket"
    bits = settings.activation_bits
    if bits is None:
        bits = FLOAT_BITS if buckets else 8
    if bits not in (8, FLOAT_BITS):
        raise KerfError(f"--activation_bits is 8, or 32 for float; got {bits}.")
    for_litert = settings.deploy == "litert" or (settings.max_bytes and not settings.deploy)
    if buckets and (bits == 8 or settings.integer_io or for_litert):
        raise KerfError(
            "LiteRT has one step for each channel, so with --granularity bucket model.tflite is "
            "all float. Choose --granularity channel, or --deploy packed with float activations."
        )
    if settings.integer_io and bits != 8:
        raise KerfError("--integer_io needs --activation_bits 8.")
    return dataclasses.replace(settings, activation_bits=bits)


def _with_deploy(settings: Settings) -> Settings:
    if not (settings.max_bytes or settings.keep_latency):
        return settings
    deploy = settings.deploy or "litert"
    if settings.keep_latency and deploy == "packed":
        raise KerfError(
            "model.kerf is for download and has no runtime to time. With --keep_latency, --deploy "
            "is litert or serving."
        )
    if settings.max_bytes and deploy not in (settings.exports or [deploy]):
        raise KerfError(
            f"--max_bytes is for the {deploy} file, which --exports leaves out. Add it there, or "
            "choose another --deploy."
        )
    return dataclasses.replace(settings, deploy=deploy)


def _for_measuring(settings: Settings) -> Settings:
    if Path(str(settings.measure_latency)).expanduser().exists() and not settings.overwrite:
        raise KerfError(f"{settings.measure_latency} exists. Pass --overwrite to replace it.")
    return dataclasses.replace(
        settings, learner="channel-pruned", keep_latency=1.0, latency_table=None, plan=None
    )


def _with_plan(settings: Settings, plan: Plan) -> Settings:
    if len(plan.stages) != 1:
        raise KerfError(f"{settings.plan} has {len(plan.stages)} stages, and a run applies one.")
    (stage,) = plan.stages
    known = find_learner(stage.learner).options
    for name in stage.options:
        if name not in known:
            raise KerfError(f"{settings.plan} has an option {name!r} that {stage.learner} lacks.")
    wanted = {"learner": stage.learner, **stage.options}
    for name, value in wanted.items():
        given = getattr(settings, name)
        if given not in (DEFAULTS[name], OPTIONS[name].convert(name, value)):
            raise KerfError(
                f"The plan was made with --{name} {value}, and this run has {given}. Leave the "
                "flag out, or edit the plan."
            )
    return dataclasses.replace(settings, **wanted)
