"""A budget is shared among units so that the sum of their damages is least."""

from collections.abc import Sequence

import numpy as np

from kerf.core.space import Choice, Space
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import Array, padded

_ROUNDS = 3  # Each is an integer program, and the prices move little after the first.


def greedy(space: Space, curves: Sequence[Array], reach: int = 4) -> Array:
    """Until the budget is met, take the step that adds the least damage for the cost it saves.

    A step may skip up to `reach` levels, since the next level alone may save nothing.
    """
    levels, top, table = np.zeros(len(curves), dtype=int), space.harshest, padded(curves)
    moves = np.concatenate([size * np.eye(len(curves), dtype=int) for size in range(1, reach + 1)])
    units = np.arange(len(curves))
    while not space.fits(levels):
        options = np.minimum(levels + moves, top)
        options = options[(options != levels).any(axis=1)]
        now = space.cost(levels)
        # Savings beyond the budget are worth nothing.
        saved = now - np.maximum(space.cost(options), space.budget)
        damage = (table[units, options] - table[units, levels]).sum(axis=1)
        levels = options[np.argmin((damage + 1e-15) / np.maximum(saved, 1e-30))]
    return levels


def exact(helper: RLHelper, curves: Sequence[Array]) -> Choice:
    """Solve the multiple-choice knapsack, exactly where each level has a price of its own.

    Where prices depend on the neighbours' levels, as those of channels do, it is solved at the
    prices of the best plan so far, a few times over.
    """
    space, table, units = helper.space, padded(curves), np.arange(len(curves))
    start = greedy(space, curves)
    best = helper.fill(start, start * helper.spacing)
    for _ in range(_ROUNDS):
        damage = table[units, best].sum()
        solved = _knapsack(space, [np.minimum(c / (damage + 1e-30), 2) for c in curves], best)
        found = helper.plan(solved * helper.spacing)
        if table[units, found].sum() >= damage:
            break
        best = found
    return best


def _knapsack(space: Space, curves: Sequence[Array], around: Choice) -> Array:
    from scipy import optimize, sparse  # Only this search needs them, and they load slowly.

    now, prices = float(space.cost(np.array(around))), []
    for unit, curve in enumerate(curves):
        plans = np.tile(around, (len(curve), 1))
        plans[:, unit] = np.arange(len(curve))
        prices.append(space.cost(plans) - now)
    one_each = sparse.block_diag([np.ones((1, len(curve))) for curve in curves])
    scale = 1e4 / space.budget  # The solver's tolerance is absolute.
    result = optimize.milp(
        np.concatenate(curves),
        integrality=1,
        bounds=optimize.Bounds(0, 1),
        constraints=[
            optimize.LinearConstraint(one_each, 1, 1),
            optimize.LinearConstraint(
                scale * np.concatenate(prices), ub=scale * (space.budget - now)
            ),
        ],
        options={"node_limit": 2000},
    )
    if result.x is None:
        return np.array(around)
    parts = np.split(result.x, np.cumsum([len(curve) for curve in curves])[:-1])
    return np.array([part.argmax() for part in parts])
