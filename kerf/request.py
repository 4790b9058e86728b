"""Completes and checks the settings as a whole, before TensorFlow is loaded."""

import dataclasses
from pathlib import Path
from typing import Any

from kerf.core.errors import KerfError
from kerf.core.plan import Plan
from kerf.core.settings import AGENT, BUDGET, DEFAULTS, OPTIONS, SEARCH, Settings
from kerf.learners.registry import DEFAULT, LEARNERS, find_learner
from kerf.run_folder import check_destination
from kerf.utils.console import Console


def resolve(settings: Settings, console: Console) -> tuple[Settings, Plan | None]:
    """The settings with the learner filled in, and the plan that they name, if any."""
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
    idle = dict.fromkeys(settings.changed(*(set(LEARNERS) - {name})), f"it is not for {name}")
    if not entry.searches:
        idle |= dict.fromkeys(settings.changed(SEARCH, AGENT), f"{name} doesn't search")
    elif plan is not None:
        idle |= dict.fromkeys(settings.changed(SEARCH, AGENT, BUDGET), "--plan sets every level")
        idle.pop("score_samples", None)
        no_budgets: dict[str, Any] = dict.fromkeys(entry.budgets)
        settings = dataclasses.replace(settings, **no_budgets)
    elif settings.search != "ddpg":
        unused = [*settings.changed(AGENT), *(["rollouts"] if settings.rollouts else [])]
        idle |= dict.fromkeys(unused, f"--search {settings.search} has no agent")
    if settings.latency_table and not settings.keep_latency:
        idle["latency_table"] = "it serves --keep_latency"
    idle.pop("plan", None)
    for flag, reason in idle.items():
        console.warn(f"--{flag} has no effect: {reason}.")
    if settings.output_dir:
        check_destination(Path(settings.output_dir).expanduser(), settings.overwrite, settings)
    return dataclasses.replace(settings, learner=name), plan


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
