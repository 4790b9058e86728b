"""A search runs within its time, from a checkpoint, and with every worker scoring."""

import itertools
import time
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from kerf.config.settings import Settings
from kerf.core.checkpoint import EARLIER_PLANS
from kerf.core.space import Choice, Score
from kerf.evaluation.job import Job
from kerf.learners.base import Planner
from kerf.learners.ruled import Narrowed, out_of_reach
from kerf.refit.calibration import is_large, solving_work
from kerf.rl_agents.baselines import SPARE
from kerf.rl_agents.ddpg.agent import AgentOptions
from kerf.rl_agents.experience import Experience
from kerf.rl_agents.finalists import promising
from kerf.rl_agents.problem import Problem, SearchOptions, Trial
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import Array

_TOO_MANY = 4
"""With this many units for each affordable pass, backward passes stand in for a probe of each."""


class _OutOfTime(Exception):
    pass


def search_options(settings: Settings) -> SearchOptions:
    return settings.pick(SearchOptions, ddpg=settings.pick(AgentOptions, "ddpg_"))


def default_rollouts(planner: Planner) -> int:
    """Return enough to probe each unit, if that can be afforded, and then to search."""
    most, units = affordable_passes(planner.job), len(planner.units)
    if units > _TOO_MANY * most:
        return most // 2
    usual = round(planner.job.options.effort * (8 * units + 16))
    return max(min(most, usual), units + SPARE + min(most, usual) // 4)


def affordable_passes(job: Job) -> int:
    """Return as many as a minute or two pay for."""
    scoring = max(job.profile.flops * len(job.score_samples), 1)
    solving = 8 * solving_work(job) if is_large(job) else 0
    return int(max(min(job.flops_in(80) / (scoring + solving), 200 * job.options.effort), 30))


def search(
    planner: Planner,
    method: Callable[[Problem], object],
    options: SearchOptions,
    rollouts: int,
    experience: Experience,
    deadline: float,
    budget: float | None = None,
) -> tuple[list[Choice], list[Trial]]:
    """Return the most promising plans, with the best first, and every plan that was scored."""
    execution = planner.execution
    devices, clock, remember = execution.devices, execution.clock, execution.checkpoint.remember
    _ = planner.statistics  # All workers calibrate together.
    if budget is not None:
        planner.aim_at(budget)
    narrowed = Narrowed(planner.space, planner.bounds)
    if budget is None and narrowed.space.budget > planner.space.budget + 1e-9:
        raise out_of_reach(planner.budgets, planner.space.budget, narrowed.least)
    if devices.worker:
        # The chief alone decides, so workers on other CPUs can't drift apart.
        while (asked := devices.share(None)) is not None:
            planner.divergence(tuple(asked[0]), asked[1])
        return [*map(tuple, devices.share([]))], []

    def check_time() -> None:
        if problem.trials and (clock.interrupted or time.perf_counter() > deadline):
            raise _OutOfTime

    def score(choice: Choice, limit: float) -> Score:
        check_time()
        devices.share([choice := narrowed.outer(choice), limit])
        return planner.divergence(choice, limit)

    def own_errors(unit: int) -> Array:
        check_time()
        if unit not in experience.errors:
            experience.errors[unit] = planner.errors(unit)
        return narrowed.curve(unit, experience.errors[unit])

    def rankings() -> dict[str, list[Array]]:
        found = planner.rankings().items()
        return {name: [*itertools.starmap(narrowed.curve, enumerate(x))] for name, x in found}

    def shares(choice: Choice) -> Array:
        check_time()
        errors = [problem.errors(unit)[level] for unit, level in enumerate(choice)]
        return planner.shares(narrowed.outer(choice), errors)

    problem: Problem = Problem(
        RLHelper(narrowed.space),
        lambda *asked: Score(*remember(("roll-out", asked), partial(score, *asked))),
        cache(lambda unit: remember(("errors", unit), partial(own_errors, unit))),
        rankings,
        lambda choice: remember(("shares", choice), partial(shares, choice)),
        rollouts,
        options,
        execution.console,
        experience,
        cache(lambda choice: tuple(planner.levels_of(narrowed.outer(choice)).values())),
    )
    try:
        if budget is None and (earlier := _earlier_winner(planner)):
            problem.score("earlier release", earlier, whole=True)
        else:
            method(problem)
    except _OutOfTime:
        clock.shorten("search")
    devices.share(None)
    trials = [x._replace(choice=narrowed.outer(x.choice)) for x in problem.trials.values()]
    return [*map(tuple, devices.share([*map(narrowed.outer, promising(problem))]))], trials


def _earlier_winner(planner: Planner) -> Choice | None:
    """Return the plan that a migrated run's trained weights belong to, if it still is one."""
    space, plans = planner.space, planner.execution.checkpoint.load(EARLIER_PLANS) or ()
    known = (x for x in map(np.array, plans) if x.shape == space.harshest.shape)
    return next(
        (tuple(x.tolist()) for x in known if all(x <= space.harshest) and space.fits(x)), None
    )
