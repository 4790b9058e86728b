"""These are the searches by name. Each scores some plans, and the best is the result."""

from collections.abc import Callable

from kerf.rl_agents import baselines, rivals
from kerf.rl_agents.ddpg.adjusting import adjusting
from kerf.rl_agents.ddpg.naming import naming
from kerf.rl_agents.problem import Problem


def ddpg(problem: Problem) -> None:
    (adjusting if problem.options.starts_trained else naming)(problem)


SEARCHES: dict[str, Callable[[Problem], None]] = {
    "ddpg": ddpg,
    "uniform": baselines.uniform,
    "global": baselines.global_ranking,
    "sensitivity": baselines.sensitivity,
    "random": rivals.random_search,
    "tpe": rivals.tpe,
}
