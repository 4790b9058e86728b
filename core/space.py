"""What a search chooses among: units, their levels, and a budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kerf.utils.arrays import Array

Choice = tuple[int, ...]
"""For each unit, an index into its levels."""


GLANCES = 4
"""A glance sees one in this many of the samples that score a plan."""


class Score(NamedTuple):
    """A plan's divergence from the original. Lower is better."""

    glance: float
    whole: float
    """On all the samples, or NaN if the glance was enough."""


@dataclass(frozen=True)
class Unit:
    """One thing that gets a level of its own: a kernel, or a group of coupled channels."""

    name: str
    kind: str
    variables: Sequence[Any]
    """The Keras variables that it governs. The first one gives the unit its shape."""
    levels: tuple[float, ...]
    """As plan.json writes them, from the gentlest to the harshest."""
    kept: tuple[float, ...]
    """The share of the unit that each level leaves."""
    stride: int = 1
    original: float | None = None
    """The level of the unit as it came, if that is not the gentlest."""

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
    """From choices (..., units) to the share of the original cost that is left (...).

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
    """The cost function where each unit's level has a price of its own."""
    longest = max(map(len, costs), default=1)
    prices = np.array([np.pad(row, (0, longest - len(row)), "edge") for row in costs], dtype=float)
    prices = prices.reshape(len(costs), longest)
    return lambda choices: (prices[np.arange(len(costs)), choices].sum(axis=-1) + fixed) / total
