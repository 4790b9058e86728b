"""This rival spends all its time on swaps that keep the best plan's cost."""

from kerf.rl_agents.baselines import starting_plans
from kerf.rl_agents.problem import Problem
from kerf.rl_agents.swaps import swapped
from kerf.utils.arrays import generator


def evolution(problem: Problem) -> None:
    if starting_plans(problem) is None:
        return
    rng = generator(problem.options.seed, "evolution")
    for _ in problem.attempts():
        problem.score("evolution", swapped(problem.helper, problem.best.choice, rng))
