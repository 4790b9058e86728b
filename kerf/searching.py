"""Runs a search: within its time, from a checkpoint, and with every worker scoring."""

import time
from functools import partial

from kerf.core.space import Choice
from kerf.learners.base import SearchingLearner
from kerf.rl_agents.problem import Problem, Trial
from kerf.rl_agents.rl_helper import RLHelper
from kerf.rl_agents.searches import SEARCHES
from kerf.utils.arrays import Array


class _OutOfTime(Exception):
    pass


def search(learner: SearchingLearner) -> tuple[dict[str, float], list[Trial]]:
    """The best plan's levels, and every plan that was scored."""
    job, devices = learner.job, learner.job.devices
    if devices.worker:
        # The chief alone decides, so workers on other CPUs can't drift apart.
        while (choice := devices.share(None)) is not None:
            learner.divergence(tuple(choice))
        return devices.share({}), []
    deadline = job.clock.deadline(0.3 if job.finetune_steps else 0.6)

    def check_time() -> None:
        if problem.trials and (job.clock.interrupted or time.perf_counter() > deadline):
            raise _OutOfTime

    def score(choice: Choice) -> float:
        check_time()
        devices.share(choice)
        return learner.divergence(choice)

    def own_errors(unit: int) -> Array:
        check_time()
        return learner.errors(unit)

    problem: Problem = Problem(
        RLHelper(learner.space),
        lambda choice: job.checkpoint.remember(("score", choice), partial(score, choice)),
        lambda unit: job.checkpoint.remember(("errors", unit), partial(own_errors, unit)),
        learner.rankings,
        job.rollouts,
        job.settings,
        job.console,
    )
    try:
        SEARCHES[job.settings.search](problem)
    except _OutOfTime:
        job.clock.shorten("search")
    devices.share(None)
    return devices.share(learner.levels(problem.best.choice)), list(problem.trials.values())
