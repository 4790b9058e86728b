"""What a learner leaves behind for recovery and the exporters to honour."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.utils.arrays import Array


class Constraint(ABC):
    """A set that one weight tensor must stay in: a mask, a grid, a codebook."""

    @abstractmethod
    def forward(self, weight: Any) -> Any:
        """The tensor that the layer uses in the training pass, in place of the raw weight."""

    @abstractmethod
    def state(self) -> list[Any]:
        """The `tf.Variable`s that define the set. Recovery learns the trainable ones."""

    def project(self, weight: Array) -> Array:
        """The member of the set that stands for this weight."""
        return self.forward(tf.constant(weight)).numpy()

    def advance(self, step: int, steps: int, weight: Any) -> None:  # noqa: B027
        """Change the set as training goes on. It is final once `step == steps`."""


class Mask(Constraint):
    """Holds some weights at zero."""

    def __init__(self, keep: Array) -> None:
        self.keep = tf.Variable(keep.astype(bool), trainable=False)

    def forward(self, weight: Any) -> Any:
        return weight * tf.cast(self.keep, weight.dtype)

    def project(self, weight: Array) -> Array:
        # A product would leave negative zeros, which sparse encoders and gzip treat as values.
        return np.where(self.keep.numpy(), weight, np.zeros((), weight.dtype))

    def state(self) -> list[Any]:
        return [self.keep]


Constraints = Mapping[str, Sequence[Constraint]]
"""By weight path. Those on one weight compose, first to last."""


def constrained(weight: Any, chain: Sequence[Constraint]) -> Any:
    for constraint in chain:
        weight = constraint.forward(weight)
    return weight


def projected(weight: Array, chain: Sequence[Constraint]) -> Array:
    for constraint in chain:
        weight = constraint.project(weight)
    return weight
