"""A learner names its units and their levels, tries a plan quickly, and applies one for good."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kerf.core.budgets import Budgets
from kerf.core.errors import KerfError
from kerf.core.execution import Execution
from kerf.core.rules import Bounds
from kerf.core.space import Choice, Score, Space, Unit
from kerf.evaluation.job import Job
from kerf.learners.ruled import unit_bounds, within
from kerf.learners.scorer import Scorer
from kerf.nets.kernels import Kernel, find_kernels
from kerf.nets.tree import Hook, matches
from kerf.recovery.compressed import Compressed
from kerf.recovery.prepared import PreparedModel
from kerf.refit.calibration import Calibration, free_memory, is_large
from kerf.refit.statistics import Statistics
from kerf.targets.deployment import Deployment
from kerf.utils.arrays import Array
from kerf.utils.text import suggestion

Levels = Mapping[str, float]
"""A plan gives levels by the names of the units."""


class Planner(ABC):
    """A planner is what a search works on. It says which learners carry out the plan that wins."""

    @dataclass(frozen=True)
    class Options:
        """These are the settings that it reads, under the names of their flags."""

    level_name = "level"
    refits = True
    """Its plans are carried out with the refit in order."""
    loosest_budget = 0.9
    """A sweep goes no higher, since at a share of 1 nothing would be compressed."""

    def __init__(
        self,
        name: str,
        job: Job,
        budgets: Budgets,
        options: Any,
        deployment: Deployment,
        execution: Execution,
    ) -> None:
        self.name, self.job, self.budgets, self.options = name, job, budgets, options
        self.deployment, self.execution = deployment, execution
        self.skipped: dict[str, str] = {}
        """This names what stays as it is, with the reasons."""
        self.prepare()

    @abstractmethod
    def prepare(self) -> None:
        """Find the units from the model's structure alone, so that bad input fails at once."""

    @abstractmethod
    def make_space(self) -> Space: ...

    @abstractmethod
    def load(self, choice: Choice) -> None:
        """Put a plan into the scorer's net, without training, rebuilding or retracing anything."""

    @abstractmethod
    def errors(self, unit: int) -> Array:
        """Return the unit's own error at each of its levels, on any scale."""

    @abstractmethod
    def rankings(self) -> Mapping[str, list[Array]]:
        """Return, by model-wide criterion, the thresholds that take each unit to its levels."""

    @abstractmethod
    def stages(self, levels: Levels) -> dict[str, Levels]:
        """Return the learners that carry out a plan, in order, each with its own levels."""

    @abstractmethod
    def first_learner(self, name: str) -> "BaseLearner | None":
        """Return the first of those learners, if the search has already prepared it."""

    def handed_on(self) -> Budgets:
        """Return the budgets that those learners still have to keep."""
        return self.budgets

    def stage_options(self) -> dict[str, Any]:
        """Return the settings, by flag, that give those learners' levels their meaning."""
        return {}

    @cached_property
    def space(self) -> Space:
        return self.make_space()

    @cached_property
    def units(self) -> Sequence[Unit]:
        return self.space.units

    @cached_property
    def source(self) -> Job:
        """Return the job in the form that compression starts from."""
        return self.job

    @cached_property
    def calibration(self) -> Calibration:
        return Calibration(self.source, self.execution)

    @cached_property
    def statistics(self) -> Calibration | Mapping[str, Statistics]:
        """Return every kernel's statistics, which a search holds all at once."""
        return self.calibration.hold_all()

    @cached_property
    def scorer(self) -> Scorer:
        padding = self.calibration.padding if self.refits else None
        return Scorer(self.source, self.statistics, self.execution.devices, padding)

    def scoring_hooks(self) -> list[tuple[Any, Hook]]:
        """Return what the scorer's net needs, besides its weights, to act as a plan says."""
        return []

    def divergence(self, choice: Choice, limit: float = math.inf) -> Score:
        self.load(choice)
        score = self.scorer.comparison(self.scoring_hooks()).score(limit)
        free_memory(self.source)
        return score

    def changed_kernels(self, unit: int) -> list[str]:
        """Return the paths of the kernels in whose products the unit's level makes an error."""
        own = {id(variable) for variable in self.units[unit].variables}
        return [kernel.path for kernel in self.job.kernels if id(kernel.variable) in own]

    def shares(self, choice: Choice, errors: Sequence[float]) -> Array:
        """Return each unit's part of a plan's divergence, on any scale.

        Units that change the same kernel divide its part by their own `errors`.
        """
        self.load(choice)
        by_kernel = self.scorer.shares(self.scoring_hooks())
        places = {path: place for place, path in enumerate(by_kernel)}
        parts = np.zeros((len(choice), len(places)))
        for unit, error in enumerate(errors):
            paths = self.changed_kernels(unit)
            parts[unit, [places[path] for path in paths]] = error / max(len(paths), 1)
        return parts / (parts.sum(axis=0) + 1e-30) @ np.array([*by_kernel.values()])

    def aim_at(self, budget: float) -> None:
        """From now on, search at this share of the space's cost, and not at the user's budgets."""
        self.space, self.budgets = replace(self.space, budget=budget), Budgets(levels_given=True)

    def end_search(self) -> None:
        """Free what only roll-outs need, if the refit that comes next needs the memory."""
        if is_large(self.source):
            self.scorer.store.clear()

    def levels_of(self, choice: Choice) -> dict[str, float]:
        return self.space.levels(choice)

    def final_levels(self, choice: Choice) -> dict[str, float]:
        """Return the plan to save for the choice that won, which trial exports may still move."""
        return self.levels_of(choice)

    @cached_property
    def bounds(self) -> dict[str, Bounds]:
        return unit_bounds(self.job, self.units) if self.job.rules else {}

    def within_rules(self, levels: Levels) -> Levels:
        return within(levels, self.units, self.bounds) if self.job.rules else levels

    def expanded(self, levels: Levels) -> Levels:
        """Give each unit its own level, or else that of the first pattern that matches it."""
        names = [unit.name for unit in self.units]
        wild = (x for x in levels if x not in names and not set("*?[").isdisjoint(x))
        patterns = {x: own for x in wild if (own := [name for name in names if matches(name, x)])}
        found = {name: levels[x] for x in reversed(patterns) for name in patterns[x]}
        return found | {name: x for name, x in levels.items() if name not in patterns}

    def fixed_levels(self) -> dict[str, float]:
        """Return the plan for a run that has neither a search nor a saved plan."""
        return {}

    def check(self, levels: Levels) -> None:
        """Raise `KerfError` unless the budgets, and a saved or edited plan, suit this model."""
        units = {unit.name: unit for unit in self.units}
        for name, level in levels.items():
            if name not in units:
                why = f" ({self.skipped[name]})" if name in self.skipped else ""
                raise KerfError(
                    f"The plan names {name!r}, which this run can't compress{why}. Is the plan "
                    f"for another model?{'' if why else suggestion(name, units)}"
                )
            if rule := self.broken_rule(units[name], level):
                raise KerfError(f"In the plan, {rule}; got {level}.")

    def broken_rule(self, unit: Unit, level: float) -> str | None:
        """Say which levels a plan may give the unit, unless this is one of them."""
        rule = f"the level of {unit.name!r} is one of {unit.levels}"
        return None if level in unit.levels else rule

    def misfit(self, kernel: Kernel) -> str | None:
        """Say why this kernel can't be compressed, if it can't."""
        dtype = kernel.variable.dtype
        return None if dtype == "float32" else f"its weights are {dtype}"

    def choose_kernels(self) -> list[Kernel]:
        """Return the kernels to compress, and note the others in `skipped`."""
        self.skipped, chosen = find_kernels(self.job.net)[1], []
        for kernel in self.job.kernels:
            if reason := self.job.left_alone.get(kernel.layer_path) or self.misfit(kernel):
                self.skipped[kernel.name] = reason
            else:
                chosen.append(kernel)
        if not chosen:
            raise self.refusal(f"kernel that {self.name} can compress")
        return chosen

    def refusal(self, lacking: str) -> KerfError:
        reasons = "".join(f" {name}: {why}." for name, why in list(self.skipped.items())[:3])
        return KerfError(f"The model has no {lacking}.{reasons}")


class BaseLearner(Planner):
    """A learner carries out its own plans."""

    adds_layers = False
    """Later stages then have units that the original lacks."""

    @abstractmethod
    def apply(self, levels: Levels) -> Compressed:
        """Return a compressed copy of the model, refitted but not fine-tuned."""

    def for_training(self, refitted: Compressed, levels: Levels, steps: int) -> PreparedModel:
        """Return a copy to train for these steps, or for a number not yet known if that is 0."""
        return PreparedModel.of(self.start_of_training(refitted), steps)

    def start_of_training(self, refitted: Compressed) -> Compressed:
        chains = {path: [x.copy() for x in chain] for path, chain in refitted.constraints.items()}
        net = refitted.net.copy(weights=refitted.unrounded)
        return replace(refitted, net=net, constraints=chains, unrounded={})

    def stages(self, levels: Levels) -> dict[str, Levels]:
        return {self.name: levels}

    def first_learner(self, name: str) -> "BaseLearner":
        return self


def error_curve(error: Callable[[int], float], count: int, places: Array) -> Array:
    """Measure the error at these places from 0 to 1 among the levels, and fill in the others."""
    measured = np.unique(np.rint(places * (count - 1)).astype(int))
    # The root of the error is close to linear in the level.
    roots = np.sqrt(np.maximum.accumulate(np.maximum([*map(error, measured.tolist())], 0)))
    return np.interp(np.arange(count), measured, roots) ** 2
