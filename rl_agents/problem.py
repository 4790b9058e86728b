"""What every search is given, and the record of the plans that it scored."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kerf.core.settings import Settings
from kerf.core.space import Choice
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import Array
from kerf.utils.console import Console


class Trial(NamedTuple):
    source: str
    choice: Choice
    divergence: float

    @property
    def reward(self) -> float:
        return -math.log(max(self.divergence, 1e-12))


@dataclass
class Problem:
    helper: RLHelper
    divergence: Callable[[Choice], float]
    """The score: how far a plan's outputs are from the original's. Lower is better."""
    errors: Callable[[int], Array]
    """For one unit, its own error at each level, on any scale."""
    rankings: Callable[[], Mapping[str, list[Array]]]
    """Named model-wide criteria. Each gives, per unit and level, the threshold that reaches it."""
    rollouts: int
    settings: Settings
    console: Console
    trials: dict[Choice, Trial] = field(default_factory=dict)

    def score(self, source: str, choice: Choice) -> Trial:
        if choice not in self.trials:
            value = self.divergence(choice)
            self.trials[choice] = Trial(source, choice, value if math.isfinite(value) else 1e30)
        return self.trials[choice]

    @property
    def best(self) -> Trial:
        return min(self.trials.values(), key=lambda trial: trial.divergence)
