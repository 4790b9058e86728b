"""These searches need no model of the score. The others start from their plans."""

from collections.abc import Sequence

import numpy as np

from kerf.core.space import Choice
from kerf.rl_agents import allocation
from kerf.rl_agents.problem import Problem, Trial
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import Array

_MOST_PROBES = 12  # A unit's curve is smooth, so more would only cost passes.
_PROBED_DAMAGE = (0.01, 1.0)
"""A unit's curve is measured where its damage is this share of a whole plan's."""


def starting_plans(problem: Problem) -> bool:
    """Score the cheap plans, and say whether the budget leaves anything to search for."""
    uniform(problem)
    global_ranking(problem)
    first_allocation(problem)
    return any(problem.best.choice)


def uniform(problem: Problem) -> None:
    problem.score("uniform", same_share(problem.helper))


def global_ranking(problem: Problem) -> None:
    """Try one threshold for the whole model, on each of the learner's criteria."""
    for name, thresholds in problem.rankings().items():
        problem.score(name, by_threshold(problem.helper, thresholds))


def sensitivity(problem: Problem) -> None:
    """Measure each unit's curve with the others left alone, then share out the budget exactly."""
    curves = first_allocation(problem)[0]
    count = min(problem.rollouts // len(curves) - 2, _MOST_PROBES)
    for unit in problem.console.track(range(len(curves)), "curves"):
        wanted = problem.best.divergence * np.geomspace(*_PROBED_DAMAGE, max(count, 0))
        for level in np.unique(np.searchsorted(curves[unit][:-1], wanted)).tolist():
            problem.probe(unit, max(level, min(len(curves[unit]) - 1, 1)))
        curves[unit] = _curve(problem, unit)
    problem.score("sensitivity", allocation.exact(problem.helper, curves))


def first_allocation(problem: Problem) -> tuple[list[Array], Trial]:
    """One probe for each unit tells what its own error costs, and a second one corrects it."""
    helper, space = problem.helper, problem.helper.space
    typical, probed = same_share(helper), {unit for unit, _ in problem.experience.probes}
    for unit in problem.console.track(range(len(space.units)), "sensitivity"):
        if unit not in probed:
            errors = problem.errors(unit)
            # An error too small to measure says nothing about the levels beyond it.
            telling = int(np.argmax(errors >= 0.02 * errors[-1]))
            problem.probe(unit, int(min(max(typical[unit], telling, 1), space.harshest[unit])))
    curves, trial = _allocated(problem, _curves(problem))
    if not problem.can_probe_again:
        return curves, trial
    return _allocated(problem, probed_at(problem, trial.choice))


def probed_at(problem: Problem, choice: Choice) -> list[Array]:
    """Return the curves once they are exact at this plan's levels."""
    for unit in np.flatnonzero(choice).tolist():
        problem.probe(unit, choice[unit])
    return _curves(problem)


def _curves(problem: Problem) -> list[Array]:
    return [_curve(problem, unit) for unit in range(len(problem.helper.space.units))]


def _allocated(problem: Problem, curves: list[Array]) -> tuple[list[Array], Trial]:
    helper = problem.helper
    levels = allocation.greedy(helper.space, curves)
    return curves, problem.score("sensitivity", helper.fill(levels, levels * helper.spacing))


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
