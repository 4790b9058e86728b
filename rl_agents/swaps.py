"""A swap spares a few units of a plan, and others pay for that (EvoPress; Sieberling et al., 2025).

It reaches plans that no sensitivity leads to, as where two units' errors cancel.
"""

from itertools import islice

import numpy as np

from kerf.core.space import Choice
from kerf.rl_agents.problem import Problem
from kerf.rl_agents.rl_helper import RLHelper
from kerf.rl_agents.surrogate import optimistic_scores

_REACH = 0.1
"""On a long ladder, a swap moves a unit by up to this share of it."""
_DRAWN, _KEPT = 12, 32
"""For each swap that is scored, this many are drawn, and this many wait for the next turn."""


class Swaps:
    """It draws many swaps of the best plan, and proposes the one that promises most."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._waiting = problem, list[Choice]()

    def proposal(self, rng: np.random.Generator) -> Choice:
        """Return the best plan itself if every swap is a known plan."""
        problem, best = self._problem, self._problem.best.choice
        drawn = (swapped(problem.helper, best, rng) for _ in range(_DRAWN))
        choices = [*dict.fromkeys([*self._waiting, *drawn])]
        ranked = (choices[i] for i in np.argsort(optimistic_scores(problem, choices)))
        self._waiting = [*islice(filter(problem.is_new, ranked), _KEPT)]
        return self._waiting[0] if self._waiting else best


def swapped(helper: RLHelper, choice: Choice, rng: np.random.Generator) -> Choice:
    levels, top = np.array(choice), helper.space.harshest
    steps = rng.integers(1, np.maximum(_REACH * top, 1) + 1)
    spared = rng.permutation(np.flatnonzero(levels))[: min(rng.integers(1, 4, 2))]
    levels[spared] = np.maximum(levels - steps, 0)[spared]
    while not helper.space.fits(levels):
        able = np.flatnonzero(levels < top)
        unit = rng.choice(others if len(others := np.setdiff1d(able, spared)) else able)
        levels[unit] = min(levels[unit] + steps[unit], top[unit])
    return helper.fill(levels, levels * helper.spacing)
