"""A search chooses within a space: units, their levels, and a budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kerf.utils.arrays import Array, padded

Choice = tuple[int, ...]
"""A choice has, for each unit, an index into its levels."""

SUBSET_DIVISOR = 4
"""A plan is first scored on one in this many samples, which is enough to tell a poor one."""


class Score(NamedTuple):
    """A score is a plan's divergence from the teacher. Lower is better."""

    subset: float
    full: float
    """This is on all the samples, or NaN if the plan was dropped after the subset."""


@dataclass(frozen=True)
class Unit:
    """A unit gets a level of its own. It is a kernel, or a group of coupled channels."""

    name: str
    kind: str
    variables: Sequence[Any]
    """It governs these Keras variables. The first one gives the unit its shape."""
    levels: tuple[float, ...]
    """These are as plan.json writes them, from the gentlest to the harshest."""
    kept: tuple[float, ...]
    """Each level leaves this share of the unit."""
    stride: int = 1
    original: float | None = None
    """This is the level of the unit as it came, if that is not the gentlest."""
    level_name: str = ""
    """Its levels count this: "sparsity", "bits", "channels", "rank" or a plug-in's own word."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variables[0].shape)

    @property
    def parameters(self) -> int:
        return sum(int(np.prod(variable.shape)) for variable in self.variables)


@dataclass(frozen=True)
class Space:
    units: Sequence[Unit]
    cost: Callable[[Array], Array]
    """This maps choices (..., units) to the share of the original cost that is left (...).

    A harsher level never costs more.
    """
    budget: float

    @property
    def harshest(self) -> Array:
        return np.array([len(unit.levels) - 1 for unit in self.units], dtype=int)

    def fits(self, choices: Array | Choice) -> Array:
        return np.asarray(self.cost(np.asarray(choices)) <= self.budget + 1e-12)

    def levels(self, choice: Choice) -> dict[str, float]:
        return {unit.name: unit.levels[i] for unit, i in zip(self.units, choice, strict=True)}


def additive_cost(costs: Sequence[Array], fixed: float, total: float) -> Callable[[Array], Array]:
    """Return the cost function where each unit's level has a price of its own."""
    prices = padded(costs).astype(float)
    return lambda choices: (prices[np.arange(len(costs)), choices].sum(axis=-1) + fixed) / total
