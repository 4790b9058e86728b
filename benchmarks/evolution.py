"""This rival evolves a plan by swaps that keep its cost (EvoPress; Sieberling et al., 2025)."""

import numpy as np

from kerf.rl_agents.baselines import starting_plans
from kerf.rl_agents.problem import Problem
from kerf.utils.arrays import generator

_REACH = 0.1
"""On a long ladder, a swap moves a unit by up to this share of it."""


def evolution(problem: Problem) -> None:
    """Each child of the best plan spares a few units, and others pay for that in turn."""
    if starting_plans(problem) is None:
        return
    helper, rng = problem.helper, generator(problem.options.seed, "evolution")
    top = helper.space.harshest
    for _ in problem.attempts():
        levels = np.array(problem.best.choice)
        steps = rng.integers(1, np.maximum(_REACH * top, 1) + 1)
        spared = rng.permutation(np.flatnonzero(levels))[: min(rng.integers(1, 4, 2))]
        levels[spared] = np.maximum(levels - steps, 0)[spared]
        while not helper.space.fits(levels):
            able = np.flatnonzero(levels < top)
            unit = rng.choice(others if len(others := np.setdiff1d(able, spared)) else able)
            levels[unit] = min(levels[unit] + steps[unit], top[unit])
        problem.score("evolution", helper.fill(levels, levels * helper.spacing))
