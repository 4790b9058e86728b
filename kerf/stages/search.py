"""Runs a search: within its time, from a checkpoint, and with every worker scoring."""

import time
from functools import cache, partial

from kerf.core.space import Choice, Score
from kerf.learners.base import SearchingLearner
from kerf.rl_agents.experience import Experience
from kerf.rl_agents.problem import Problem, Trial
from kerf.rl_agents.rl_helper import RLHelper
from kerf.rl_agents.searches import SEARCHES
from kerf.utils.arrays import Array


class _OutOfTime(Exception):
    pass


def search(
    learner: SearchingLearner,
    experience: Experience,
    budget: float | None = None,
    rollouts: int | None = None,
) -> tuple[dict[str, float], list[Trial]]:
    """The best plan's levels, and every plan that was scored.

    `budget` stands in for the user's, as a share on the scale of the learner's space.
    """
    job, devices = learner.job, learner.job.devices
    if budget is not None:
        learner.aim_at(budget)
    if devices.worker:
        # The chief alone decides, so workers on other CPUs can't drift apart.
        while (asked := devices.share(None)) is not None:
            learner.divergence(tuple(asked[0]), asked[1])
        return devices.share({}), []
    deadline = job.clock.deadline(0.3 if job.finetune_steps else 0.6)

    def check_time() -> None:
        if problem.trials and (job.clock.interrupted or time.perf_counter() > deadline):
            raise _OutOfTime

    def score(choice: Choice, limit: float) -> Score:
        check_time()
        devices.share([choice, limit])
        return learner.divergence(choice, limit)

    def own_errors(unit: int) -> Array:
        check_time()
        if unit not in experience.errors:
            experience.errors[unit] = learner.errors(unit)
        return experience.errors[unit]

    problem: Problem = Problem(
        RLHelper(learner.space),
        lambda *asked: Score(*job.checkpoint.remember(("score", asked), partial(score, *asked))),
        cache(lambda unit: job.checkpoint.remember(("errors", unit), partial(own_errors, unit))),
        learner.rankings,
        rollouts or job.rollouts,
        job.settings,
        job.console,
        experience,
    )
    try:
        SEARCHES[job.settings.search](problem)
    except _OutOfTime:
        job.clock.shorten("search")
    devices.share(None)
    levels = (learner.levels if budget is None else learner.space.levels)(problem.best.choice)
    return devices.share(levels), list(problem.trials.values())
