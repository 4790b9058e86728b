"""Kerf ships one actor, trained on other models by benchmarks/agent."""

import json
from functools import cache
from importlib import resources

import numpy as np

from kerf.rl_agents.ddpg.networks import squashed_output
from kerf.utils.arrays import Array

FILE = "trained.json"


@cache
def _stored() -> tuple[list[Array], float]:
    document = json.loads(resources.files("kerf.rl_agents.ddpg").joinpath(FILE).read_bytes())
    return [np.array(each, np.float32) for each in document["actor"]], document["measured_share"]


def trained_actions(states: Array) -> Array:
    return squashed_output(_stored()[0], states, normalise=False)[:, 0]


def measured_share() -> float:
    """Return the weight of a plan's measured divergence in its score, on a logarithmic scale."""
    return _stored()[1]
