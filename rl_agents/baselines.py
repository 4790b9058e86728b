"""The cheap searches. The agent starts from their plans."""

from collections.abc import Sequence

import numpy as np

from kerf.core.space import Choice, Space
from kerf.rl_agents.problem import Problem
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import Array


def uniform(problem: Problem) -> None:
    """Every unit keeps the same share."""
    removed = [1 - np.array(unit.kept) for unit in problem.helper.space.units]
    problem.score("uniform", by_threshold(problem.helper, removed))


def global_ranking(problem: Problem) -> None:
    """One threshold for the whole model, on each of the learner's criteria."""
    for name, thresholds in problem.rankings().items():
        problem.score(name, by_threshold(problem.helper, thresholds))


def sensitivity(problem: Problem) -> None:
    """Compress one unit at a time to learn what its error costs, then share out the budget."""
    helper, space = problem.helper, problem.helper.space
    typical = by_threshold(helper, [1 - np.array(unit.kept) for unit in space.units])
    curves = []
    for index in problem.console.track(range(len(space.units)), "sensitivity"):
        probe = np.zeros(len(space.units), dtype=int)
        errors = problem.errors(index)
        # An error too small to measure says nothing about the levels beyond it.
        telling = int(np.argmax(errors >= 0.02 * errors[-1]))
        probe[index] = min(max(typical[index], telling, 1), space.harshest[index])
        damage = np.nan_to_num(problem.divergence(tuple(probe.tolist())), nan=1e30, posinf=1e30)
        curves.append(errors * max(damage, 1e-12) / max(errors[probe[index]], 1e-30))
    levels = allocate(space, curves)
    problem.score("sensitivity", helper.fill(levels, levels * helper.spacing))


def by_threshold(helper: RLHelper, thresholds: Sequence[Array]) -> Choice:
    """Take the steps of all units in the order of their thresholds, until the budget is met."""
    steps = sorted(
        (float(value), level, unit)
        for unit, values in enumerate(thresholds)
        for level, value in enumerate(np.maximum.accumulate(values[1:]))
    )
    order = np.array([unit for _, _, unit in steps], dtype=int)
    low, high = 0, len(order)
    while low < high:
        middle = (low + high) // 2
        if helper.space.fits(np.bincount(order[:middle], minlength=len(thresholds))):
            high = middle
        else:
            low = middle + 1
    levels = np.bincount(order[:low], minlength=len(thresholds))
    return helper.fill(levels, levels * helper.spacing)


def allocate(space: Space, curves: Sequence[Array], reach: int = 4) -> Array:
    """Until the budget is met, take the step that adds the least damage for the cost it saves.

    A step may skip up to `reach` levels, since the next level alone may save nothing.
    """
    levels, top = np.zeros(len(curves), dtype=int), space.harshest
    table = np.array([np.pad(c, (0, top.max() + 1 - len(c)), "edge") for c in curves])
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
