"""Every search is given a problem, which records the plans that it scored."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kerf.core.space import SUBSET_DIVISOR, Choice, Score
from kerf.rl_agents.ddpg.agent import AgentOptions
from kerf.rl_agents.experience import Experience
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import Array, padded
from kerf.utils.console import Console

WORST = 1e30
"""This is the score of a plan whose outputs are not finite."""
_TOLERANCE = 0.05
"""A plan is dropped if, on the subset, it is worse than the best by more than this share."""
_MOST_KNOWN = 50  # After this many known plans in a row, a small space is used up.


@dataclass(frozen=True)
class SearchOptions:
    search: str
    seed: int
    agent: str | None
    ddpg_patience: int
    ddpg_action_noise: float
    ddpg_parameter_noise: float
    ddpg: AgentOptions


class Trial(NamedTuple):
    source: str
    choice: Choice
    divergence: float
    """For a plan that was dropped, this is an estimate."""
    subset: float
    dropped: bool = False
    refitted: float | None = None
    """A finalist has this divergence once its plan is carried out."""

    @property
    def cost(self) -> float:
        return 1 / SUBSET_DIVISOR if self.dropped else 1.0

    @property
    def reward(self) -> float:
        return -math.log(max(self.divergence, 1e-12))


@dataclass
class Problem:
    helper: RLHelper
    divergence: Callable[[Choice, float], Score]
    """This scores a plan. It stops after the subset of the samples if that is above the limit."""
    errors: Callable[[int], Array]
    """This gives one unit's own error at each level, on any scale."""
    rankings: Callable[[], Mapping[str, list[Array]]]
    """Each named model-wide criterion gives, per unit and level, the threshold that reaches it."""
    shares: Callable[[Choice], Array]
    """This gives each unit's part of a plan's divergence, on any scale, from a backward pass."""
    rollouts: int
    options: SearchOptions
    console: Console
    experience: Experience = field(default_factory=Experience)
    """This comes from earlier searches of the same units, and this one adds to it."""
    outcome: Callable[[Choice], Hashable] = tuple
    """Choices with the same outcome are one plan, as where a learner spends what they leave."""
    trials: dict[Hashable, Trial] = field(default_factory=dict)
    """These go by their outcome."""
    curves: list[Array] = field(default_factory=list)
    """These give each unit's damage alone at each level, once that has been measured."""
    other_passes: int = 0
    """Probes and backward passes count as a roll-out each."""

    def score(self, source: str, choice: Choice, whole: bool = False) -> Trial:
        """Unless the plan is to be scored `whole`, drop it if it is poor on the subset."""
        if (outcome := self.outcome(choice)) not in self.trials:
            best = None if whole or not self.trials else self.best
            limit = best.subset * (1 + _TOLERANCE) if best else math.inf
            subset, full = self.divergence(choice, limit)
            dropped = best is not None and math.isnan(full)
            if best and dropped:
                full = best.divergence * subset / max(best.subset, 1e-12)
            self.trials[outcome] = Trial(source, choice, _finite(full), _finite(subset), dropped)
        return self.trials[outcome]

    def is_new(self, choice: Choice) -> bool:
        return self.outcome(choice) not in self.trials

    def probe(self, unit: int, level: int) -> float:
        """Return the divergence with this one unit compressed, and all others at their gentlest."""
        probes = self.experience.probes
        if (unit, level) not in probes:
            choice = tuple(level * (i == unit) for i in range(len(self.helper.space.units)))
            probes[unit, level] = _finite(self.divergence(choice, math.inf).full)
            self.other_passes += 1
        return probes[unit, level]

    def alone(self, choices: Array) -> Array:
        """Return what each unit of each plan costs alone, from the curves."""
        return padded(self.curves)[np.arange(len(self.curves)), choices]

    def in_context(self, choice: Choice) -> Array:
        """Return each unit's share of the plan's divergence. A negative one counts as small."""
        self.other_passes += 1
        shares = np.nan_to_num(self.shares(choice), posinf=0, neginf=0)
        shares = np.maximum(shares, -0.25 * shares) + 1e-30
        return shares / shares.sum()

    def attempts(self) -> Iterator[None]:
        """Yield until the roll-outs are spent, or every new plan turns out to be a known one."""
        known = 0
        for used in self.console.track(range(math.ceil(self.spent), self.rollouts), "search"):
            while self.spent <= used and known < _MOST_KNOWN:
                count = len(self.trials)
                yield
                known = known + 1 if len(self.trials) == count else 0

    @property
    def spent(self) -> float:
        """Return the roll-outs used so far, counted by the samples that were scored."""
        return self.other_passes + sum(trial.cost for trial in self.trials.values())

    @property
    def best(self) -> Trial:
        return min(self.trials.values(), key=lambda trial: (trial.dropped, trial.divergence))


def _finite(value: float) -> float:
    return min(value, WORST) if math.isfinite(value) else WORST
