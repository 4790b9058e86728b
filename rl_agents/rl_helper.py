"""The helper turns units into states, and actions into plans that meet the budget."""

from collections.abc import Sequence

import numpy as np

from kerf.core.space import Choice, Space
from kerf.utils.arrays import Array, padded

_LEVEL_NAMES = ("sparsity", "bits", "channels")
"""A rank, or a plug-in's level, is none of these."""
STATE_SIZE = len(_LEVEL_NAMES) + 5


class RLHelper:
    """Here an action runs from 0, a unit's gentlest level, to 1, its harshest."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self._top = space.harshest

    @property
    def spacing(self) -> Array:
        """Return, for each unit, the distance between the actions of two neighbouring levels."""
        return 1 / np.maximum(self._top, 1)

    def actions(self, choice: Choice) -> Array:
        return np.array(choice) * self.spacing

    def states(self, curves: Sequence[Array], choice: Choice, shares: Array) -> Array:
        """Describe each unit at this plan, in terms that mean the same in any model.

        A state has what the unit's levels count, one-hot; its depth among such units; the share
        that it keeps; its damage alone, by the `curves`, and its cost, both beside the others';
        and last how much more its share of the plan's divergence is than that damage foretells.
        """
        units, space, levels = self.space.units, self.space, np.array(choice)
        names = [unit.level_name for unit in units]
        depths = [names[:i].count(x) / max(names.count(x) - 1, 1) for i, x in enumerate(names)]
        kept = [unit.kept[level] / unit.kept[0] for unit, level in zip(units, choice, strict=True)]
        harshest = np.where(np.eye(len(units), dtype=bool), self._top, levels)
        costs = 1 - space.cost(harshest) / max(float(space.cost(levels)), 1e-12)
        damages = padded(curves)[np.arange(len(units)), levels]
        damages, costs = (x / x.mean() for x in np.maximum([damages, costs], 1e-12))
        columns = [
            [[name == each for each in _LEVEL_NAMES] for name in names],
            *(np.array(each) - 0.5 for each in (depths, kept)),
            *(np.clip(np.log(each), -3, 3) / 2 for each in (damages, costs)),
            np.log((len(units) * shares + 0.1) / (damages + 0.1)),
        ]
        return np.nan_to_num(np.column_stack(columns)).astype(np.float32)

    def plan(self, actions: Array) -> Choice:
        """Return the plan nearest to any actions that is within budget, with none to spare.

        Clamping alone would make the last units pay for every earlier excess, so all actions
        first move by the one amount that meets the budget.
        """
        actions, shift = np.clip(np.nan_to_num(actions, nan=0.5), 0, 1), 1.0
        for step in 0.5 ** np.arange(14):
            shift -= step * self.space.fits(self._levels(actions + shift - step))
        return self.fill(self.clamp(self._levels(actions + shift)), actions + shift)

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
        # Spending only makes other steps dearer, so a unit that once didn't fit never will.
        levels, steps, units = levels.copy(), np.eye(len(levels), dtype=int), np.flatnonzero(levels)
        while len(units) and len(units := units[self.space.fits(levels - steps[units])]):
            levels[units[np.argmax((levels - wanted * self._top)[units])]] -= 1
            units = units[levels[units] > 0]
        return tuple(levels.tolist())

    def _levels(self, actions: Array) -> Array:
        return np.rint(np.clip(actions, 0, 1) * self._top).astype(int)
