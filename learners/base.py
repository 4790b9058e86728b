"""What a learner supplies: its units, a quick way to try a plan, and a way to apply one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from kerf.core.constraint import ActivationRange, Constraint, Constraints
from kerf.core.errors import KerfError
from kerf.core.quantized import Quantized
from kerf.core.space import Choice, Score, Space, Unit
from kerf.core.workload import Cost
from kerf.evaluation.subject import Job
from kerf.evaluation.task import Kind
from kerf.learners.scorer import Scorer
from kerf.nets.kernels import Kernel, find_kernels
from kerf.nets.net import Net
from kerf.nets.tree import Hook
from kerf.recovery.hints import Hint
from kerf.refit.calibration import calibrate
from kerf.refit.statistics import Statistics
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
    activations: Mapping[str, ActivationRange] | None = None
    """By layer path, the outputs that are trained at 8 bits. None leaves all activations float."""
    rate_factor: float = 1.0
    """A factor on fine-tuning's automatic rates."""
    hints: Mapping[str, Hint] = field(default_factory=dict)
    """By layer path, the outputs that fine-tuning also holds to the original's."""
    finish: Callable[[], None] | None = None
    """The last touches, once the weights are trained."""

    def all_constraints(self) -> list[Constraint]:
        on_weights = [constraint for chain in self.constraints.values() for constraint in chain]
        return [*on_weights, *(self.activations or {}).values()]

    def hooks(self) -> list[tuple[Any, Hook]]:
        """Under these, the net rounds its activations as the integer file will."""
        pairs = (self.activations or {}).items()
        return [(self.net.layers[path], partial(_rounded, limits)) for path, limits in pairs]

    def quantized(self, job: Job) -> Quantized:
        """The integers behind the net's weights as they are now."""
        weights = {
            path: form
            for path, chain in self.constraints.items()
            for constraint in chain
            if (form := constraint.integers(self.net.weights[path].numpy())) is not None
        }
        if self.activations is None:
            return Quantized(weights)
        ranges = {path: limits.ends() for path, limits in self.activations.items()}
        batches = job.range_samples.batches(job.profile.batch_size(16))
        inputs = [batch.inputs for batch in batches]
        regresses = any(head.kind is Kind.VALUES for head in job.task.heads)
        return Quantized(weights, ranges, inputs, job.settings.integer_io, regresses)


def _rounded(limits: ActivationRange, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return limits.forward(call(*args, **kwargs))


class Learner(ABC):
    """The constructor reads only the model's structure, so bad input fails before any work."""

    level_title = "level"
    space: Space

    def __init__(self, job: Job, cost: Cost) -> None:
        self.job = job
        self.cost = cost
        self.skipped: dict[str, str] = {}
        """What stays as it is, by name, with the reason."""

    @property
    def units(self) -> Sequence[Unit]:
        return self.space.units

    @cached_property
    def source(self) -> Job:
        """The job with the original in the form that this learner starts from."""
        return self.job

    def choose_kernels(self, purpose: str, misfit: Callable[[Kernel], str | None]) -> list[Kernel]:
        """Those that this learner takes. `skipped` gets the others, with the reasons."""
        self.skipped, chosen = find_kernels(self.job.net)[1], []
        for kernel in self.job.kernels:
            if reason := self.job.left_alone.get(kernel.layer_path) or misfit(kernel):
                self.skipped[kernel.name] = reason
            else:
                chosen.append(kernel)
        if not chosen:
            reasons = "".join(f" {name}: {why}." for name, why in list(self.skipped.items())[:3])
            raise KerfError(f"The model has no kernel that {purpose}.{reasons}")
        return chosen

    @staticmethod
    def not_float32(kernel: Kernel) -> str | None:
        dtype = kernel.variable.dtype
        return None if dtype == "float32" else f"its weights are {dtype}"

    @cached_property
    def nonzero(self) -> dict[str, Array]:
        """For each kernel that came with zeros, a mask of its other weights."""
        masks = ((kernel.path, kernel.variable.numpy() != 0) for kernel in self.job.kernels)
        return {path: mask for path, mask in masks if not mask.all()}

    def fixed_levels(self) -> dict[str, float]:
        """The plan for a run that has neither a search nor a saved plan."""
        return {}

    @abstractmethod
    def apply(self, levels: Mapping[str, float]) -> Compressed:
        """A compressed copy of the model, refitted but not fine-tuned."""

    def check(self, levels: Mapping[str, float]) -> None:
        """Raise `KerfError` unless a saved or edited plan suits this model."""
        names = [unit.name for unit in self.units]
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
        return calibrate(self.source)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.source, self.statistics)

    @abstractmethod
    def load(self, choice: Choice) -> None:
        """Put a plan into the scorer's net, without training, rebuilding or retracing anything."""

    def scoring_hooks(self) -> list[tuple[Any, Hook]]:
        """What the scorer's net needs, besides its weights, to act as a plan says."""
        return []

    def divergence(self, choice: Choice, limit: float = math.inf) -> Score:
        self.load(choice)
        return self.scorer.divergence(self.scoring_hooks(), limit)

    @abstractmethod
    def errors(self, unit: int) -> Array:
        """The unit's own error at each of its levels, on any scale."""

    @abstractmethod
    def rankings(self) -> Mapping[str, list[Array]]:
        """For `--search global`: by criterion, the threshold that takes each unit to each level."""

    def aim_at(self, budget: float) -> None:
        """From now on, search at this share of the space's cost, and not at the user's budget."""
        self.space = replace(self.space, budget=budget)

    def levels(self, choice: Choice) -> dict[str, float]:
        """The plan to save for the choice that won."""
        return self.space.levels(choice)
