"""A survey measures each unit's sensitivity, which the trained agent then adjusts."""

from dataclasses import dataclass

import numpy as np

from kerf.core.space import Choice
from kerf.rl_agents import allocation
from kerf.rl_agents.baselines import first_allocation
from kerf.rl_agents.problem import Problem
from kerf.rl_agents.rl_helper import Facts, RLHelper
from kerf.utils.arrays import Array, padded

REACH = 2.0
"""An action of 0 divides a unit's sensitivity by e to this power, and 1 multiplies it so."""


def factors(actions: Array) -> Array:
    return np.exp(REACH * (2 * np.asarray(actions) - 1))


@dataclass(frozen=True)
class Survey:
    helper: RLHelper
    curves: list[Array]
    """These give each unit's damage at each level, with all the other units left alone."""
    facts: Facts

    def scaled(self, actions: Array) -> list[Array]:
        """Return the curves as if each unit were as much more sensitive as its action says."""
        return [curve * x for curve, x in zip(self.curves, factors(actions), strict=True)]

    def plan(self, actions: Array) -> Choice:
        levels = allocation.greedy(self.helper.space, self.scaled(actions))
        return self.helper.fill(levels, levels * self.helper.spacing)

    def damages(self, choice: Choice) -> Array:
        return padded(self.curves)[np.arange(len(choice)), choice]


def surveyed(problem: Problem) -> Survey:
    curves, trial = first_allocation(problem)
    return Survey(problem.helper, curves, problem.helper.facts(curves, trial.choice))
