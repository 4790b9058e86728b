"""A search runs within its time, from a checkpoint, and with every worker scoring."""

import itertools
import math
import time
from functools import cache, partial

import numpy as np

from kerf.config.settings import Settings
from kerf.core.space import Choice, Score
from kerf.evaluation.job import Job
from kerf.learners.base import Planner
from kerf.learners.ruled import Narrowed, out_of_reach
from kerf.refit.calibration import is_large, solving_work
from kerf.rl_agents.baselines import same_share
from kerf.rl_agents.ddpg.agent import AgentOptions
from kerf.rl_agents.experience import Experience
from kerf.rl_agents.problem import Problem, SearchOptions, Trial
from kerf.rl_agents.rl_helper import RLHelper
from kerf.rl_agents.searches import SEARCHES
from kerf.utils.arrays import Array

_TRAINED_ROLLOUTS = 20
_TOO_MANY = 4
"""With this many units for each affordable pass, backward passes stand in for a probe of each."""


class _OutOfTime(Exception):
    pass


def search_options(settings: Settings) -> SearchOptions:
    return settings.pick(SearchOptions, ddpg=settings.pick(AgentOptions, "ddpg_"))


def default_rollouts(job: Job, options: SearchOptions) -> int:
    most = affordable_passes(job)
    usual = max(round(_TRAINED_ROLLOUTS * job.options.effort), 1)
    return min(most // 3, usual) if options.starts_trained else most


def affordable_passes(job: Job) -> int:
    """Return as many as a minute or two pay for."""
    scoring = max(job.profile.flops * len(job.score_samples), 1)
    solving = 8 * solving_work(job) if is_large(job) else 0
    return int(max(min(job.flops_in(80) / (scoring + solving), 200 * job.options.effort), 30))


def search(
    planner: Planner,
    options: SearchOptions,
    rollouts: int,
    experience: Experience,
    time_share: float = 1.0,
    budget: float | None = None,
) -> tuple[dict[str, float], list[Trial]]:
    """Return the best plan's levels, and every plan that was scored.

    `budget` stands in for the user's, as a share on the scale of the planner's space.
    """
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
        return devices.share({}), []
    deadline = clock.deadline(time_share)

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

    problem: Problem = Problem(
        RLHelper(narrowed.space),
        lambda *asked: Score(*remember(("score", asked), partial(score, *asked))),
        cache(lambda unit: remember(("errors", unit), partial(own_errors, unit))),
        rankings,
        rollouts,
        options,
        execution.console,
        experience,
        affordable_passes(planner.job) if options.starts_trained else 0,
    )

    def probed_together(choice: Choice) -> Array | None:
        damages = planner.damages(narrowed.outer(choice))
        if damages is None:
            return None
        return damages * problem.divergence(choice, math.inf).full / (damages.sum() or 1.0)

    try:
        if len(narrowed.space.units) > _TOO_MANY * affordable_passes(planner.job):
            typical = np.clip(same_share(problem.helper), 1, narrowed.space.harshest).tolist()
            found = remember("damages", partial(probed_together, tuple(typical)))
            experience.probes |= (
                {} if found is None else dict(zip(enumerate(typical), found.tolist(), strict=True))
            )
        SEARCHES[options.search](problem)
    except _OutOfTime:
        clock.shorten("search")
    devices.share(None)
    levels = (planner.final_levels if budget is None else planner.space.levels)(
        narrowed.outer(problem.best.choice)
    )
    if is_large(planner.source):  # The refit that comes next needs the memory.
        planner.scorer.store.clear()
    return devices.share(levels), list(problem.trials.values())
