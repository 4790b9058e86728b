"""A learner leaves constraints behind, for recovery and the exporters to honour."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.quantized import Integers
from kerf.utils.arrays import Array


class Constraint(ABC):
    """A constraint is a set that one tensor must stay in, such as a mask, grid or codebook."""

    rate = 0.0
    """This is the peak size of a step on its trainable state."""

    @abstractmethod
    def forward(self, weight: Any) -> Any:
        """Return the tensor that the layer uses in training, in place of the raw weight."""

    @abstractmethod
    def state(self) -> list[Any]:
        """Return the `tf.Variable`s that define the set. Recovery learns the trainable ones."""

    def project(self, weight: Array) -> Array:
        """Return the member of the set that stands for this weight."""
        return self.forward(tf.constant(weight)).numpy()

    def advance(self, step: int, steps: int, weight: Any) -> None:  # noqa: B027
        """Change the set as training goes on. It is final once `step == steps`."""

    def relative_scales(self) -> Array | None:
        """Return each part's scale relative to the whole weight's, where the parts differ."""
        return None

    def integers(self, weight: Array) -> Integers | None:
        """Return a member of the set as integers, if the set has such a form."""
        return None


class Mask(Constraint):
    """A mask holds some weights at zero."""

    def __init__(self, keep: Array) -> None:
        self.keep = tf.Variable(keep.astype(bool), trainable=False)

    def forward(self, weight: Any) -> Any:
        return weight * tf.cast(self.keep, weight.dtype)

    def project(self, weight: Array) -> Array:
        # A product would leave negative zeros, which sparse encoders and gzip treat as values.
        return np.where(self.keep.numpy(), weight, np.zeros((), weight.dtype))

    def state(self) -> list[Any]:
        return [self.keep]


class ActivationRange(Constraint):
    """This rounds an activation to 8 bits, in a range whose ends are learned."""

    rate = 0.003  # The ends are learned as logarithms, so a step moves one by 0.3% at most.

    def __init__(self, low: float, high: float) -> None:
        self._start = tf.constant([low, high], tf.float32)
        self._growth = tf.Variable(tf.zeros(2))

    def forward(self, weight: Any) -> Any:
        ends = self._start * tf.exp(self._growth)
        values = tf.cast(weight, tf.float32)
        values = tf.quantization.fake_quant_with_min_max_vars(values, ends[0], ends[1])
        return tf.cast(values, weight.dtype)

    def ends(self) -> tuple[float, float]:
        low, high = (self._start * tf.exp(self._growth)).numpy().tolist()
        return low, high

    def state(self) -> list[Any]:
        return [self._growth]


Constraints = Mapping[str, Sequence[Constraint]]
"""They are listed by weight path. Those on one weight compose, first to last."""


def straight_through(value: Any, rounded: Any) -> Any:
    """Return `rounded`, with the gradient of `value`."""
    return value + tf.stop_gradient(rounded - value)


def constrained(weight: Any, chain: Sequence[Constraint]) -> Any:
    for constraint in chain:
        weight = constraint.forward(weight)
    return weight


def projected(weight: Array, chain: Sequence[Constraint]) -> Array:
    for constraint in chain:
        weight = constraint.project(weight)
    return weight
