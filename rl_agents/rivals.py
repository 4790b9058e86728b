"""Random search and TPE get the agent's starting plans, and as many roll-outs."""

import warnings

import numpy as np

from kerf.rl_agents.baselines import starting_plans
from kerf.rl_agents.problem import Problem
from kerf.utils.arrays import generator

_SPREADS = (0.02, 0.25)
_ROOM = 0.1
"""Draws lie near the starting plans' actions, since far ones almost never score as well."""


def random_search(problem: Problem) -> None:
    """Draw plans independently around the best starting plan, from near to far.

    Draws from the whole space almost never reach the starting plans' scores.
    """
    if starting_plans(problem) is None:
        return
    helper, rng = problem.helper, generator(problem.options.seed, "random search")
    centre = helper.actions(problem.best.choice)
    for _ in problem.attempts():
        spread = np.maximum(np.exp(rng.uniform(*np.log(_SPREADS))), 0.5 * helper.spacing)
        moved = rng.random(len(centre)) < rng.uniform(0.2, 1)
        problem.score("random", helper.plan(centre + moved * rng.normal(0, spread)))


def tpe(problem: Problem) -> None:
    """Run Optuna's multivariate tree-structured Parzen estimator (Bergstra et al., 2011)."""
    import optuna

    if starting_plans(problem) is None:
        return
    helper = problem.helper
    starts = np.array([helper.actions(trial.choice) for trial in problem.trials.values()])
    room = np.maximum(_ROOM, helper.spacing)
    ends = zip(starts.min(axis=0) - room, starts.max(axis=0) + room, strict=True)
    ranges: dict[str, optuna.distributions.BaseDistribution] = {
        str(unit): optuna.distributions.FloatDistribution(max(low, 0.0), min(high, 1.0))
        for unit, (low, high) in enumerate(ends)
    }
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=0, multivariate=True, seed=problem.options.seed
            )
        study = optuna.create_study(sampler=sampler, direction="maximize")
        for actions, trial in zip(starts.clip(0, 1), problem.trials.values(), strict=True):
            given = dict(zip(ranges, actions.tolist(), strict=True))
            study.add_trial(
                optuna.trial.create_trial(params=given, distributions=ranges, value=trial.reward)
            )
        for _ in problem.attempts():
            asked = study.ask(ranges)
            choice = helper.plan(np.array([asked.params[name] for name in ranges]))
            study.tell(asked, problem.score("tpe", choice).reward)
    finally:
        optuna.logging.set_verbosity(verbosity)
