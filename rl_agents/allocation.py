"""A budget is shared among units so that the sum of their damages is least."""

from collections.abc import Sequence

import numpy as np

from kerf.core.space import Choice, Space
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import Array, padded

_ROUNDS = 3  # Each is a knapsack, and the prices move little after the first.
_MOST_STATES = 2000
"""Beyond this many partial plans only the most promising go on, which bounds the time."""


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


def filled(helper: RLHelper, curves: Sequence[Array]) -> Choice:
    """Return the greedy plan, with what its last step left over spent."""
    levels = greedy(helper.space, curves)
    return helper.fill(levels, levels * helper.spacing)


def exact(helper: RLHelper, curves: Sequence[Array]) -> Choice:
    """Solve the multiple-choice knapsack, exactly where each level has a price of its own.

    Where prices depend on the neighbours' levels, as those of channels do, it is solved at the
    prices of the best plan so far, a few times over.
    """
    space, table, units = helper.space, padded(curves), np.arange(len(curves))
    best = filled(helper, curves)
    for _ in range(_ROUNDS):
        damage = table[units, best].sum()
        solved = _around(space, [np.minimum(c / (damage + 1e-30), 2) for c in curves], best)
        found = helper.plan(solved * helper.spacing)
        if table[units, found].sum() >= damage:
            break
        best = found
    return best


def _around(space: Space, curves: Sequence[Array], around: Choice) -> Array:
    now, prices = float(space.cost(np.array(around))), []
    for unit, curve in enumerate(curves):
        plans = np.tile(around, (len(curve), 1))
        plans[:, unit] = np.arange(len(curve))
        prices.append(space.cost(plans) - now)
    solved = knapsack(padded(curves), padded(prices), space.budget - now + 1e-12)
    return np.array(around) if solved is None else np.minimum(solved, space.harshest)


def knapsack(damages: Array, prices: Array, room: float) -> Array | None:
    """Return a column for each row, with the least damage of those whose prices fit in the room.

    This is dynamic programming over the Pareto front (Nemhauser and Ullmann, 1969). At the
    Lagrange multiplier r, a level's regret is its damage + r price, less the least in its row. A
    plan can beat the relaxation's own only if its regrets sum to less than r times the room that
    that one leaves, which rules out most levels.
    """
    rows = np.arange(len(prices))
    if (least := prices.min(axis=1)).sum() > room:
        return None
    low, high = -100.0, 100.0
    for _ in range(60):
        middle = (low + high) / 2
        fits = prices[rows, (damages + 2**middle * prices).argmin(axis=1)].sum() <= room
        low, high = (low, middle) if fits else (middle, high)
    regrets = damages + 2**high * prices
    regrets -= regrets.min(axis=1, keepdims=True)
    relaxed = regrets.argmin(axis=1)
    gap = 2**high * (room - prices[rows, relaxed].sum())
    # A state is the price, the damage and the regret of a plan for the rows so far.
    table, states, links = np.stack([prices, damages, regrets], axis=-1), np.zeros((1, 3)), []
    for row in rows:
        levels = np.flatnonzero(regrets[row] <= gap)
        states = (states[:, None] + table[row, levels]).reshape(-1, 3)
        price, damage, regret = states.T
        kept = np.flatnonzero((price + least[row + 1 :].sum() <= room) & (regret <= gap))
        if not len(kept):  # Rounding took the relaxation's own plan past the room.
            return relaxed
        kept = kept[np.lexsort((damage[kept], price[kept]))]
        kept = kept[damage[kept] < np.minimum.accumulate(np.r_[np.inf, damage[kept[:-1]]])]
        kept = kept[np.argsort(regret[kept], kind="stable")[:_MOST_STATES]]
        states = states[kept]
        links.append((kept // len(levels), levels[kept % len(levels)]))
    state, chosen = states[:, 1].argmin(), []
    for parents, levels in reversed(links):
        chosen.append(levels[state])
        state = parents[state]
    return np.array(chosen[::-1])
