"""One search leaves its experience to the next, and agent.json keeps the agent's part."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kerf.core.errors import KerfError
from kerf.core.plan import read_document
from kerf.rl_agents.migration import widened
from kerf.utils.arrays import Array

FORMAT = "kerf-agent"
VERSION = 3
FILE = "agent.json"


@dataclass
class Experience:
    actor: list[Array] = field(default_factory=list)
    critic: list[Array] = field(default_factory=list)
    """These are both networks' weights, or nothing before any agent has searched."""
    naming_actor: list[Array] = field(default_factory=list)
    """This is a saved agent that went by the units' indexes. Its plan is tried."""
    probes: dict[tuple[int, int], float] = field(default_factory=dict)
    """These are by unit and level. They and the rest last for one run."""
    errors: dict[int, Array] = field(default_factory=dict)
    agent: Any = None
    """The agent itself is kept, since its graphs are slow to trace again."""


@dataclass(frozen=True)
class SavedAgent:
    units: list[str]
    actor: list[Array]
    critic: list[Array]
    by_index: bool = False

    def experience(self, path: Path, wanted: tuple[int, ...]) -> Experience:
        if self.by_index:
            return Experience(naming_actor=self.actor)
        hidden = tuple(len(bias) for bias in self.actor[1:-1:2])
        if hidden != wanted:
            raise KerfError(
                f"The agent in {path} has --ddpg_hidden {','.join(map(str, hidden))}. "
                "Give the same."
            )
        return Experience(self.actor, self.critic)


def agents_to_json(agents: Mapping[str, SavedAgent]) -> str:
    def rounded(weights: Array) -> Any:
        return np.nan_to_num(weights).astype(float).round(5).tolist()

    each = {
        learner: {"units": agent.units, "actor": agent.actor, "critic": agent.critic}
        for learner, agent in agents.items()
    }
    document = {"format": FORMAT, "version": VERSION, "agents": each}
    return json.dumps(document, default=rounded, separators=(",", ":")) + "\n"


def read_agents(path: Path) -> dict[str, SavedAgent]:
    """Return the saved agents by learner."""
    path = path / FILE if path.is_dir() else path
    document = read_document(path, "agent", FORMAT, VERSION)
    try:
        return {name: _agent(x, document["version"]) for name, x in document["agents"].items()}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise KerfError(f"The agent {path} is damaged. Leave --agent out.") from error


def _agent(stored: dict[str, Any], version: int) -> SavedAgent:
    weights = _layers(stored["actor"]), _layers(stored["critic"])
    if version == 2 and stored["state"] == "portable":
        return SavedAgent(list(stored["units"]), *widened(*weights))
    return SavedAgent(list(stored["units"]), *weights, by_index=version < 3)


def _layers(stored: list[Any]) -> list[Array]:
    arrays = [np.array(weights, np.float32) for weights in stored]
    ranks = [array.ndim for array in arrays]
    if ranks != [2, 1] * max(len(ranks) // 2, 1) or not all(np.isfinite(a).all() for a in arrays):
        raise ValueError("these are not kernels and biases")
    return arrays
