"""These are the searches by name. Each scores some plans, and the best is the result."""

from collections.abc import Callable

from kerf.rl_agents import baselines, rivals
from kerf.rl_agents.ddpg.search import ddpg
from kerf.rl_agents.problem import Problem

SEARCHES: dict[str, Callable[[Problem], None]] = {
    "ddpg": ddpg,
    "uniform": baselines.uniform,
    "global": baselines.global_ranking,
    "sensitivity": baselines.sensitivity,
    "random": rivals.random_search,
    "tpe": rivals.tpe,
}
