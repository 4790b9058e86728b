"""The settings are completed and checked as a whole, before TensorFlow is loaded."""

import dataclasses
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kerf.config import targets
from kerf.config.deploying import (
    GATE,
    ON_THE_FILE,
    check_activations,
    check_targets,
    check_timing,
    with_deploy,
)
from kerf.config.paths import portable
from kerf.config.settings import AGENT, BUDGET, DEFAULTS, OPTIONS, QUANTIZATION, SEARCH, Settings
from kerf.core import rules
from kerf.core.budgets import Budgets
from kerf.core.clock import Clock
from kerf.core.cluster import number_from_environment, number_in
from kerf.core.errors import KerfError
from kerf.core.plan import Plan
from kerf.core.quantized import FLOAT_BITS
from kerf.core.user_code import is_function
from kerf.learners.registry import DEFAULT, LEARNERS, Entry, find_chain, find_learner, takers
from kerf.run.folder import check_destination, check_not_in_use
from kerf.run.resuming import check_unchanged, resumed
from kerf.targets.registry import ANY_WIDTH, TARGETS
from kerf.utils.console import Console


@dataclass(frozen=True)
class UserObjects:
    """A caller in Python passes these objects. Where one is None, the settings name it."""

    model: Any = None
    data: Any = None
    objects: Mapping[str, Any] = field(default_factory=dict)
    strategy: Any = None
    task: Mapping[str, Any] = field(default_factory=dict)
    """This has `loss`, `metric`, `class_weight` and `evaluate`, where they are not text."""
    clock: Clock = field(default_factory=Clock)
    named: frozenset[str] = frozenset()
    """The user gave these settings, some perhaps with their default values."""


def resolve(
    settings: Settings, console: Console, given: UserObjects
) -> tuple[Settings, Plan | None]:
    """Return the settings with the learner filled in, and the plan that they name, if any."""
    if settings.time_limit:
        given.clock.end = console.started + settings.time_limit
    earlier = None
    if settings.resume:
        settings, earlier = resumed(settings, given.named, given.model is not None)
    settings, plan = _completed(settings, console)
    if earlier is not None:
        check_unchanged(settings, earlier)
    else:
        check_timing(settings)
    if not is_chief(settings, given):
        return dataclasses.replace(settings, output_dir=None, serving_dir=None), plan
    if settings.output_dir:
        check_not_in_use(folder := Path(settings.output_dir).expanduser())
        if earlier is None:
            check_destination(folder, settings.overwrite, settings)
    check_targets(settings)
    return settings, plan


def under_plan(settings: Settings, plan: Plan) -> Settings:
    """Return a run's completed settings as they are with its own plan as --plan."""
    learner = ",".join(stage.learner for stage in plan.stages)
    options = {name: value for stage in plan.stages for name, value in stage.options.items()}
    return _without_aims(dataclasses.replace(settings, learner=learner, **options), {})


def is_chief(settings: Settings, given: UserObjects) -> bool:
    if settings.strategy == "multi-worker":
        return not number_from_environment()
    return not number_in(given.strategy)


def _completed(settings: Settings, console: Console) -> tuple[Settings, Plan | None]:
    settings = dataclasses.replace(settings, deploy=settings.deploy or targets.implied(settings))
    if settings.rules:
        settings = dataclasses.replace(settings, rules=rules.as_text(settings.rules))
    if settings.measure_latency:
        settings = _for_measuring(settings)
    if settings.inspect:
        for flag in settings.changed(BUDGET, SEARCH, AGENT):
            console.warn(f"--{flag} has no effect: this command compresses nothing.")
        return dataclasses.replace(settings, output_dir=None, serving_dir=None), None
    plan = Plan.read(settings.plan, settings.learner) if settings.plan else None
    if plan is not None:
        settings = _with_plan(settings, plan)
    if not settings.learner and targets.deployed(settings).generates:  # Zeros gain nothing there.
        searches = settings.max_bytes or settings.average_bits
        settings = dataclasses.replace(
            settings, learner="mixed-quant" if searches else "uniform-quant"
        )
    name = settings.learner or DEFAULT
    chain = find_chain(name)
    budgets = [budget for entry in chain.values() for budget in entry.budgets]
    _check_budgets(settings, name, [*budgets, *(ON_THE_FILE if plan else GATE)])
    last = list(chain.values())[-1]
    if settings.max_bytes and "max_bytes" not in last.budgets and plan is None:
        raise KerfError(
            f"--max_bytes is for a chain's last learner, and {list(chain)[-1]} doesn't take it. "
            "End with mixed-quant, or give --learner auto."
        )
    if set(settings.changed(BUDGET)) <= {"relative_drop"}:
        settings = dataclasses.replace(settings, **last.default_budget)
    own = {flag for entry in chain.values() for flag in (*entry.options, *entry.flags)}
    others = {flag for entry in LEARNERS.values() for flag in (*entry.options, *entry.flags)} - own
    if (deployed := targets.deployed(settings)).only_integers:
        others -= {"activation_bits", "integer_io"}
        check_activations(settings.activation_bits or 8, [deployed])
    changed = (
        flag for flag in OPTIONS if flag in others and getattr(settings, flag) != DEFAULTS[flag]
    )
    idle = dict.fromkeys(changed, f"it is not for {name}")
    settings = dataclasses.replace(settings, learner=name)
    if "activation_bits" in own:
        settings = _for_quantizing(settings, last, idle)
    if plan is not None:
        settings = _without_aims(settings, idle)
    else:
        idle |= _idle_search_flags(settings, name, chain)
    if settings.relative_drop and settings.max_drop is None:
        idle["relative_drop"] = "it serves --max_drop"
    if settings.latency_table and not settings.keep_latency:
        idle["latency_table"] = "it serves --keep_latency"
    idle.pop("plan", None)
    if budgets:
        idle.pop("score_samples", None)  # They also judge the refit and the fine-tuning.
    settings = with_deploy(settings)
    for flag, reason in idle.items():
        console.warn(f"--{flag} has no effect: {reason}.")
    return settings, plan


def _without_aims(settings: Settings, idle: dict[str, str]) -> Settings:
    """Keep only the budgets that a file is checked against, and add the rest to `idle`."""
    unused = [flag for flag in settings.changed(SEARCH, AGENT, BUDGET) if flag not in ON_THE_FILE]
    idle |= dict.fromkeys(unused, "--plan sets every level")
    unwritten = targets.deployed(settings).name not in (settings.exports or TARGETS)
    if settings.keep_latency and (settings.latency_table or unwritten):
        idle["keep_latency"] = (
            "--plan sets every level, and the file that it is for isn't timed here"
        )
    dropped = {flag: DEFAULTS[flag] for flag in settings.changed(BUDGET) if flag in idle}
    return dataclasses.replace(settings, **dropped)


def _check_budgets(settings: Settings, name: str, budgets: Sequence[str]) -> None:
    for budget in settings.changed(BUDGET):
        if budget not in budgets:
            aims = dict.fromkeys(other for other in budgets if other not in GATE)
            takes = " or ".join(f"--{other}" for other in aims) or "no budget"
            owners = " or ".join(takers(budget))
            raise KerfError(
                f"--{budget} is a budget for {owners or 'a plug-in'}; {name} takes {takes}."
            )


def _idle_search_flags(settings: Settings, name: str, chain: Mapping[str, Entry]) -> dict[str, str]:
    """Raise for those that can't be ignored."""
    searches = any(entry.searching(settings.pick(Budgets)) for entry in chain.values())
    if settings.sweep and (len(chain) > 1 or not searches):
        raise KerfError(
            f"--sweep moves the budget of one search, and {name} has "
            f"{'several stages' if len(chain) > 1 else 'none'}. Give --learner auto, or one of "
            "weight-sparse, channel-pruned, low-rank and mixed-quant."
        )
    for_agent = settings.changed(AGENT)
    if not searches:
        fixed = any(entry.fixed for entry in chain.values())
        why = "one width leaves nothing to search" if fixed else f"{name} doesn't search"
        return dict.fromkeys([*settings.changed(SEARCH), *for_agent], why)
    if settings.search == "tpe" and not importlib.util.find_spec("optuna"):
        raise KerfError('--search tpe needs Optuna. Install it with: pip install ".[tpe]".')
    idle: dict[str, str] = {}
    if settings.search != "ddpg":
        idle |= dict.fromkeys(for_agent, f"--search {settings.search} has no agent")
    if settings.rollouts and settings.search in ("uniform", "global"):
        idle["rollouts"] = f"--search {settings.search} has no agent"
    if "sweep_points" in settings.changed(SEARCH) and not settings.sweep:
        idle["sweep_points"] = "it serves --sweep"
    return idle


def _for_quantizing(settings: Settings, entry: Entry, idle: dict[str, str]) -> Settings:
    """Add the flags that have no effect to `idle`."""
    if settings.weight_bits and entry.searching(settings.pick(Budgets)):
        raise KerfError(
            "--weight_bits gives every layer one width, and --average_bits and --max_bytes search "
            "for each layer's own. Give one kind."
        )
    if entry.delegates and {"granularity", "bucket_size"} & set(settings.changed(QUANTIZATION)):
        raise KerfError(
            f"{settings.learner} gives each channel a scale. Leave --granularity and "
            "--bucket_size out."
        )
    buckets = settings.granularity == "bucket" and "granularity" in entry.options
    buckets |= targets.deployed(settings).generates
    for flag in {"granularity", "bucket_size"}.intersection(settings.changed(QUANTIZATION)):
        if flag not in entry.options:
            idle[flag] = "a codebook serves a whole layer"
        elif flag == "bucket_size" and not buckets:
            idle[flag] = "it serves --granularity bucket"
    bits, scales = settings.activation_bits, _activation_scales(settings)
    if bits is None:
        bits = FLOAT_BITS if buckets and scales != "dynamic" else 8
    target = targets.deployed(settings)
    check_activations(8 if target.only_integers and buckets else bits, targets.exported(settings))
    if scales == "dynamic" and bits != 8:
        raise KerfError("--activation_scales dynamic needs --activation_bits 8.")
    by_channel = target.integer_kernels and (settings.deploy or settings.max_bytes)
    if (
        buckets
        and scales != "dynamic"
        and (bits != FLOAT_BITS or settings.integer_io or settings.uint8_io or by_channel)
    ):
        raise KerfError(
            "Calibrated integer kernels have one scale for each channel, so with --granularity "
            "bucket they can't be used. Choose --granularity channel, --activation_scales "
            f"dynamic, or --deploy {ANY_WIDTH} with float activations."
        )
    if settings.integer_io and bits == FLOAT_BITS:
        raise KerfError("--integer_io needs --activation_bits 8 or 16.")
    if settings.uint8_io and (bits != 8 or target.only_integers):
        raise KerfError("--uint8_io is for --deploy litert with --activation_bits 8.")
    return dataclasses.replace(settings, activation_bits=bits, activation_scales=scales)


def _activation_scales(settings: Settings) -> str | None:
    """With --activation_bits alone it stays unset, as it is in the first release's files."""
    scales = settings.activation_scales
    if (deployed := targets.deployed(settings)).generates:
        if scales == "calibrated":
            raise KerfError(f"--deploy {deployed.name} has dynamic --activation_scales only.")
        return "dynamic"
    for target in (each for each in targets.exported(settings) if each.needs_ranges):
        if scales == "dynamic":
            raise KerfError(
                f"--{target.needs_ranges} needs calibrated activations. Leave out "
                "--activation_scales dynamic."
            )
        return scales if settings.resume and settings.activation_bits else "calibrated"
    if settings.activation_bits == 16 and scales != "dynamic":
        return "calibrated"
    return scales or ("by-model" if settings.activation_bits is None else None)


def _for_measuring(settings: Settings) -> Settings:
    if Path(str(settings.measure_latency)).expanduser().exists() and not settings.overwrite:
        raise KerfError(f"{settings.measure_latency} exists. Pass --overwrite to replace it.")
    return dataclasses.replace(
        settings, learner="channel-pruned", keep_latency=1.0, latency_table=None, plan=None
    )


def _with_plan(settings: Settings, plan: Plan) -> Settings:
    names = [stage.learner for stage in plan.stages]
    wanted: dict[str, Any] = {"learner": ",".join(names)}
    if portable("learner", settings.learner) == portable("learner", wanted["learner"]):
        wanted["learner"] = settings.learner
    elif plugins := [name for name in names if is_function(name)]:
        raise KerfError(
            f"{settings.plan} was made by {plugins[0]}, and loading that runs its code. If you "
            f"trust it, give --learner {wanted['learner']} too."
        )
    delegates = [name for name, entry in LEARNERS.items() if entry.delegates]
    if any(name in delegates or "," in name for name in names):
        raise KerfError(
            f"Each stage of {settings.plan} names one learner other than {' or '.join(delegates)}."
        )
    find_chain(wanted["learner"])
    for stage in plan.stages:
        for name in stage.options:
            if name not in find_learner(stage.learner).options:
                raise KerfError(
                    f"{settings.plan} has an option {name!r} that {stage.learner} lacks."
                )
        wanted |= stage.options
    for name, value in wanted.items():
        given = getattr(settings, name)
        planned_by = name == "learner" and given in delegates
        if given not in (DEFAULTS[name], OPTIONS[name].convert(name, value)) and not planned_by:
            raise KerfError(
                f"The plan was made with --{name} {value}, and this run has {given}. Leave the "
                "flag out, or edit the plan."
            )
    return dataclasses.replace(settings, **wanted)
