"""A learner returns a plain net with its constraints, which is all that recovery works from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kerf.core.constraint import ActivationRange, Constraint, Constraints
from kerf.core.quantized import Quantized
from kerf.core.report import LearnerFigures
from kerf.evaluation.fidelity import Fidelity, calibrated
from kerf.evaluation.job import Job
from kerf.nets.net import Net
from kerf.nets.tree import Hook
from kerf.recovery.hints import Hint
from kerf.utils.arrays import Array


@dataclass(frozen=True)
class Compressed:
    net: Net
    constraints: Constraints = field(default_factory=dict)
    figures: LearnerFigures = field(default_factory=lambda: LearnerFigures())
    gradual: Callable[[], None] | None = None
    """It moves the net and its constraints to a gentler start, which fine-tuning then tightens."""
    activations: Mapping[str, ActivationRange] | None = None
    """These layers' outputs are trained at 8 bits. None leaves all activations float."""
    rate_factor: float = 1.0
    """This is a factor on fine-tuning's automatic rates."""
    hints: Mapping[str, Hint] = field(default_factory=dict)
    """Fine-tuning also holds these layers' outputs to the teacher's."""
    finish: Callable[[], None] | None = None
    """It makes the learner's last changes, once the weights are trained."""

    dynamic: Mapping[str, Array] | None = None
    """This is as in `Quantized`. Training doesn't imitate it, as there is no range to learn."""
    activation_bits: int = 8
    """With 16, `activations` is empty, since training has nothing to learn from such rounding."""
    integers_demanded: bool = False
    """The flags ask for calibrated activations, which are otherwise chosen by measurement."""

    def all_constraints(self) -> list[Constraint]:
        on_weights = [constraint for chain in self.constraints.values() for constraint in chain]
        return [*on_weights, *(self.activations or {}).values()]

    def hooks(self) -> list[tuple[Any, Hook]]:
        """Return the hooks under which the net rounds its activations as the integer file will."""
        pairs = (self.activations or {}).items()
        return [(self.net.layers[path], partial(_rounded, limits)) for path, limits in pairs]

    def quantized(self, job: Job) -> Quantized:
        """Return the integers behind the net's weights as they are now."""
        weights = {
            path: form
            for path, chain in self.constraints.items()
            for constraint in chain
            if (form := constraint.integers(self.net.weights[path].numpy())) is not None
        }
        if self.activations is None:
            tolerance = Fidelity(job, False) if self.dynamic else None
            return Quantized(weights, dynamic=self.dynamic, tolerance=tolerance)
        ranges = {path: limits.ends() for path, limits in self.activations.items()}
        quantized = Quantized(weights, ranges, activation_bits=self.activation_bits)
        return calibrated(quantized, job, self.integers_demanded)


def _rounded(limits: ActivationRange, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return limits.forward(call(*args, **kwargs))
