"""These searches need no model of the score. The others start from their plans."""

from collections.abc import Sequence

import numpy as np

from kerf.core.space import Choice
from kerf.rl_agents import allocation
from kerf.rl_agents.problem import Problem
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import Array

SPARE = 8
"""Units are probed one by one if that leaves this many roll-outs."""
_MOST_PROBES = 12  # A unit's curve is smooth, so more would only cost passes.
_PROBED_DAMAGE = (0.01, 1.0)
"""A unit's curve is measured where its damage is this share of a whole plan's."""


def starting_plans(problem: Problem) -> list[Array] | None:
    """Score the cheap plans. Return the units' curves, unless the budget leaves nothing to do."""
    if not problem.curves:
        uniform(problem)
        global_ranking(problem)
        _allocate(problem, _first_curves(problem))
    return problem.curves if any(problem.best.choice) else None


def uniform(problem: Problem) -> None:
    problem.score("uniform", same_share(problem.helper), whole=True)


def global_ranking(problem: Problem) -> None:
    """Try one threshold for the whole model, on each of the learner's criteria."""
    for name, thresholds in problem.rankings().items():
        problem.score(f"global {name}", by_threshold(problem.helper, thresholds), whole=True)


def sensitivity(problem: Problem) -> None:
    """Measure each unit's curve with the others left alone, then share out the budget exactly."""
    _allocate(problem, curves := _first_curves(problem))
    count = min(int(problem.rollouts - problem.spent - 1) // len(curves), _MOST_PROBES)
    if count < 2:
        return
    for unit in problem.console.track(range(len(curves)), "curves"):
        wanted = problem.best.divergence * np.geomspace(*_PROBED_DAMAGE, count)
        for level in np.unique(np.searchsorted(curves[unit][:-1], wanted)).tolist():
            problem.probe(unit, max(level, min(len(curves[unit]) - 1, 1)))
    _allocate(problem, _curves(problem))


def _first_curves(problem: Problem) -> list[Array]:
    """One probe for each unit tells what its own error costs, and a second one corrects it.

    Where the roll-outs are too few, the units' shares of a plan's divergence stand in for both.
    """
    helper, space, probes = problem.helper, problem.helper.space, problem.experience.probes
    count, typical = len(space.units), same_share(helper)
    if not probes and problem.rollouts < count + SPARE:
        _estimate(problem, typical)
        _estimate(problem, allocation.filled(helper, _curves(problem)))
    probed = {unit for unit, _ in probes}
    for unit in problem.console.track([x for x in range(count) if x not in probed], "sensitivity"):
        errors = problem.errors(unit)
        # An error too small to measure says nothing about the levels beyond it.
        telling = int(np.argmax(errors >= 0.02 * errors[-1]))
        problem.probe(unit, int(min(max(typical[unit], telling, 1), space.harshest[unit])))
    if problem.rollouts >= 4 * count + SPARE:
        choice = allocation.filled(helper, _curves(problem))
        problem.score("sensitivity", choice, whole=True)
        for unit in np.flatnonzero(choice).tolist():
            problem.probe(unit, choice[unit])
    return _curves(problem)


def _estimate(problem: Problem, choice: Choice) -> None:
    """A unit with no error has no share to tell by, so each goes to a level that has some."""
    first = [int(np.argmax(problem.errors(unit) > 0)) for unit in range(len(choice))]
    levels, probes = tuple(np.maximum(choice, first).tolist()), problem.experience.probes
    shares = problem.in_context(levels)
    problem.other_passes += 1
    damages = shares * problem.divergence(levels, np.inf).full
    for key, damage in zip(enumerate(levels), np.nan_to_num(damages).tolist(), strict=True):
        probes[key] = (probes.get(key, damage) + damage) / 2


def _allocate(problem: Problem, curves: list[Array]) -> None:
    problem.score("sensitivity", allocation.exact(problem.helper, curves), whole=True)
    problem.curves = curves


def _curves(problem: Problem) -> list[Array]:
    return [_curve(problem, unit) for unit in range(len(problem.helper.space.units))]


def _curve(problem: Problem, unit: int) -> Array:
    """Return the unit's damage at every level: its own error, scaled to meet the probes."""
    errors, probes = problem.errors(unit), problem.experience.probes
    levels = sorted(level for probed, level in probes if probed == unit)
    factors = [max(probes[unit, i], 1e-12) / max(errors[i], 1e-30) for i in levels]
    between = np.exp(np.interp(np.arange(len(errors)), levels, np.log(factors)))
    return np.maximum.accumulate(errors * between)


def same_share(helper: RLHelper) -> Choice:
    """Return the plan in which every unit keeps the same share."""
    return by_threshold(helper, [1 - np.array(unit.kept) for unit in helper.space.units])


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
