"""Kerf ships one actor, trained on other models by benchmarks/agent."""

import json
from functools import cache
from importlib import resources

import numpy as np

from kerf.rl_agents.ddpg.networks import squashed_output
from kerf.utils.arrays import Array

FILE = "trained.json"


@cache
def _actor() -> list[Array]:
    document = json.loads(resources.files("kerf.rl_agents.ddpg").joinpath(FILE).read_bytes())
    return [np.array(each, np.float32) for each in document["actor"]]


def trained_actions(states: Array) -> Array:
    return squashed_output(_actor(), states, normalise=False)[:, 0]
