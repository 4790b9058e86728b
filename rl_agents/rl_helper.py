"""The helper turns units into states, and actions into plans that meet the budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kerf.core.space import Choice, Space, Unit
from kerf.utils.arrays import Array

Policy = Callable[[Array], Array]
"""A policy maps states (n, state_size) to actions (n,)."""

_LEVEL_NAMES = ("sparsity", "bits", "channels")
"""The shipped agent has seen these. It treats a rank or a plug-in's level as none of them."""


def padded_shape(unit: Unit) -> tuple[int, ...]:
    """Return (height, width, inputs, outputs). Lower ranks get ones, and 3-D folds an axis."""
    shape = (1,) * (4 - len(unit.shape)) + unit.shape
    return (int(np.prod(shape[:-3])), *shape[-3:])


@dataclass(frozen=True)
class Facts:
    """These describe the units at one plan, in terms that mean the same in any model."""

    level_names: list[str]
    depths: list[float]
    """These run from 0 to 1 among the units of one level name."""
    damages: list[float]
    """Each is the divergence that the unit's level causes alone."""
    costs: list[float]
    """Each is the share of the cost that the unit's harshest level would save."""
    kept: list[float]
    """Each is a share of what the unit's gentlest level keeps."""

    def states(self) -> Array:
        """Return each unit's level name, one-hot, then its depth, kept share, damage and cost."""
        level_names = [
            [level_name == each for each in _LEVEL_NAMES] for level_name in self.level_names
        ]
        shares = (np.maximum(each, 1e-12) for each in (self.damages, self.costs))
        relative = [np.clip(np.log(each / each.mean()), -3, 3) / 2 for each in shares]
        centred = [np.array(each) - 0.5 for each in (self.depths, self.kept)]
        return np.nan_to_num(np.column_stack([level_names, *centred, *relative])).astype(np.float32)


class RLHelper:
    """An action runs from 0, a unit's gentlest level, to 1, its harshest.

    `facts` gives the portable state, which the trained agent reads. `states` gives one that holds,
    in this order: the unit's one-hot index; its four-dimensional shape, parameter count, stride and
    share of the cost; its kind, one-hot; the parameters of the later units; the budget that the
    earlier units used; and the budget left for this unit and the later ones.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self._top = space.harshest
        units, count = space.units, len(space.units)
        self._floor = float(space.cost(self._top))
        alone = space.cost(np.diag(self._top))
        parameters = np.array([unit.parameters for unit in units], dtype=float)
        sizes = np.log([[*padded_shape(unit), unit.parameters, unit.stride] for unit in units])
        measures = np.column_stack([sizes, space.cost(0 * self._top) - alone])
        kinds = sorted({unit.kind for unit in units})
        self._fixed = np.column_stack(
            [
                np.eye(count),
                measures / np.maximum(measures.max(axis=0), 1e-12),
                [[unit.kind == kind for kind in kinds] for unit in units],
                1 - np.cumsum(parameters) / parameters.sum(),
            ]
        )
        self.state_size = self._fixed.shape[1] + 2

    @property
    def spacing(self) -> Array:
        """Return, for each unit, the distance between the actions of two neighbouring levels."""
        return 1 / np.maximum(self._top, 1)

    def actions(self, choice: Choice) -> Array:
        return np.array(choice) * self.spacing

    def states(self, *choices: Choice) -> Array:
        """Return the state in which each unit's level was chosen, one plan after another."""
        count = len(self._top)
        decided = np.where(np.tri(count, k=-1, dtype=bool), np.array(choices)[:, None], self._top)
        return self._states(np.tile(np.arange(count), len(choices)), decided.reshape(-1, count))

    def facts(self, curves: Sequence[Array], choice: Choice) -> Facts:
        """Describe the units at this plan, given each one's damage at every level."""
        units, space, levels = self.space.units, self.space, np.array(choice)
        level_names = [unit.level_name for unit in units]
        harshest = np.where(np.eye(len(units), dtype=bool), self._top, levels)
        return Facts(
            level_names,
            [
                level_names[:i].count(x) / max(level_names.count(x) - 1, 1)
                for i, x in enumerate(level_names)
            ],
            [float(curve[level]) for curve, level in zip(curves, choice, strict=True)],
            (1 - space.cost(harshest) / max(float(space.cost(levels)), 1e-12)).tolist(),
            [float(x.kept[level] / x.kept[0]) for x, level in zip(units, choice, strict=True)],
        )

    def play(self, policy: Policy, count: int) -> Array:
        """Ask the policy for each unit in turn, in `count` roll-outs at once."""
        decided = np.tile(self._top, (count, 1))
        actions = np.zeros(decided.shape)
        for unit, top in enumerate(self._top):
            actions[:, unit] = _valid(policy(self._states(np.full(count, unit), decided)))
            decided[:, unit] = np.rint(actions[:, unit] * top)
        return actions

    def plan(self, actions: Array) -> Choice:
        """Return the plan nearest to any actions that is within budget, with none to spare."""
        return self.plans(actions[None])[0]

    def plans(self, actions: Array) -> list[Choice]:
        """Return `plan` for each row.

        Clamping alone would make the last units pay for every earlier excess, so all actions
        first move by the one amount that meets the budget.
        """
        actions, shifts = _valid(actions), np.ones((len(actions), 1))
        for step in 0.5 ** np.arange(14):
            shifts -= step * self.space.fits(self._levels(actions + shifts - step))[:, None]
        levels = self._levels(actions + shifts)
        for row in np.flatnonzero(~self.space.fits(levels)):
            levels[row] = self.clamp(levels[row])
        return self._filled(levels, actions + shifts)

    def clamp(self, levels: Array) -> Array:
        """Raise each level in turn as far as needed for the later units to meet the budget."""
        if self.space.fits(levels):
            return levels
        decided = self._top.copy()
        for unit, level in enumerate(levels):
            options = np.tile(decided, (self._top[unit] - level + 1, 1))
            options[:, unit] = np.arange(level, self._top[unit] + 1)
            decided = options[np.argmax(self.space.fits(options))]
        return decided

    def fill(self, levels: Array, wanted: Array) -> Choice:
        """Spend what is left, first on the units furthest above their wanted action."""
        return self._filled(levels[None], wanted[None])[0]

    def _filled(self, levels: Array, wanted: Array) -> list[Choice]:
        # Spending only makes other steps dearer, so a unit that once didn't fit never will.
        levels, movable = levels.copy(), levels > 0
        while movable.any():
            rows, units = np.nonzero(movable)
            gentler = levels[rows] - (units[:, None] == np.arange(len(self._top)))
            movable[rows, units] = self.space.fits(gentler)
            first = np.where(movable, levels - wanted * self._top, -np.inf).argmax(axis=1)
            levels[np.arange(len(levels)), first] -= movable.any(axis=1)
            movable &= levels > 0
        return [tuple(row) for row in levels.tolist()]

    def _levels(self, actions: Array) -> Array:
        return np.rint(np.clip(actions, 0, 1) * self._top).astype(int)

    def _states(self, units: Array, decided: Array) -> Array:
        room = max(self.space.budget - self._floor, 1e-9)
        used = np.minimum((self.space.cost(decided) - self._floor) / room, 2)
        return np.column_stack([self._fixed[units], used, 1 - used]).astype(np.float32)


def _valid(actions: Array) -> Array:
    return np.clip(np.nan_to_num(actions, nan=0.5), 0, 1)
