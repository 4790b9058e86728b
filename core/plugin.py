"""The base class for a compression method of the user's own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any


class Learner(ABC):
    """A way to compress one kernel at a time. Kerf makes it with no arguments.

    Kerf searches for each kernel's level under `--keep_cost`, refits, fine-tunes and exports.

    Attributes:
        levels: The numbers that a kernel's level is chosen from, from gentlest to harshest.
        level_name: What reports call them.
    """

    levels: Sequence[float]
    level_name = "level"

    @abstractmethod
    def cost(self, shape: tuple[int, ...], level: float) -> float:
        """What a kernel of this shape costs at a level, in any unit. Harsher never costs more."""

    @abstractmethod
    def project(self, weight: Any, level: float) -> Any:
        """The tensor that stands for this float32 kernel at a level, in the same shape.

        Write it in TensorFlow ops: it is also traced into the training step. It needs no
        gradient, and should leave its own result as it is.
        """
