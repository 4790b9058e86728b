"""What a learner supplies: its units, a quick way to try a plan, and a way to apply one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kerf.core.constraint import Constraints
from kerf.core.cost import Cost
from kerf.core.errors import KerfError
from kerf.core.space import Choice, Space
from kerf.learners.calibration import calibrate
from kerf.learners.job import Job
from kerf.learners.scorer import Scorer
from kerf.learners.statistics import Statistics
from kerf.nets.net import Net
from kerf.utils.arrays import Array
from kerf.utils.text import suggestion


@dataclass(frozen=True)
class Compressed:
    net: Net
    constraints: Constraints = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    """For the report."""
    gradual: Callable[[], None] | None = None
    """Moves the net and its constraints to a gentler start, which fine-tuning then tightens."""


class Learner(ABC):
    """The constructor reads only the model's structure, so bad input fails before any work."""

    level_title = "level"
    space: Space

    def __init__(self, job: Job, cost: Cost) -> None:
        self.job = job
        self.cost = cost
        self.skipped: dict[str, str] = {}
        """What stays as it is, by name, with the reason."""

    @abstractmethod
    def apply(self, levels: Mapping[str, float]) -> Compressed:
        """A compressed copy of the model, refitted but not fine-tuned."""

    def check(self, levels: Mapping[str, float]) -> None:
        """Raise `KerfError` unless a saved or edited plan suits this model."""
        names = [unit.name for unit in self.space.units]
        for name in levels:
            if name not in names:
                why = f" ({self.skipped[name]})" if name in self.skipped else ""
                raise KerfError(
                    f"The plan names {name!r}, which this run can't compress{why}. Is the plan "
                    f"for another model?{'' if why else suggestion(name, names)}"
                )


class SearchingLearner(Learner):
    @cached_property
    def statistics(self) -> dict[str, Statistics]:
        return calibrate(self.job)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.job, self.statistics)

    @abstractmethod
    def divergence(self, choice: Choice) -> float:
        """Score a plan, without training, rebuilding or retracing anything."""

    @abstractmethod
    def errors(self, unit: int) -> Array:
        """The unit's own error at each of its levels, on any scale."""

    @abstractmethod
    def rankings(self) -> Mapping[str, list[Array]]:
        """For `--search global`: by criterion, the threshold that takes each unit to each level."""

    def levels(self, choice: Choice) -> dict[str, float]:
        """The plan to save for the choice that won."""
        return self.space.levels(choice)
