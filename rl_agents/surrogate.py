"""A Gaussian process foretells a plan's score from the plans that a search has scored."""

from collections.abc import Sequence

import numpy as np

from kerf.core.space import Choice
from kerf.rl_agents.problem import Problem
from kerf.utils.arrays import Array

_NEAR, _MOST = 2.5, 256
"""It is fitted to the latest plans that scored within this many times the best one's."""
_SLOPE, _BUMP, _WIDTH, _NOISE = 0.5, 0.04, 0.3, 0.04**2
"""These are the variances of each trend and of what departs from the trends, the distance in
actions over which such a departure holds, and the variance of a score. Scores are logarithms."""


def optimistic_scores(problem: Problem, choices: Sequence[Choice]) -> Array:
    """Return each plan's expected score less its uncertainty, as a logarithm beside the best's.

    The trends go by the units' levels, by what they cost alone, and by their shares of that.
    """
    best = problem.best
    near = [x for x in problem.trials.values() if x.reward >= best.reward - np.log(_NEAR)][-_MOST:]
    plans, known = np.array([*(x.choice for x in near), *choices]), len(near)
    moves = (plans - best.choice) * problem.helper.spacing
    alone = np.maximum(problem.alone(plans), 1e-12)
    total = alone.sum(axis=1, keepdims=True)
    trends = np.hstack([moves, np.log(total), alone / total])
    trends -= trends[:known].mean(axis=0)
    lengths = np.square(moves).sum(axis=1)
    distances = lengths[:, None] + lengths - 2 * moves @ moves.T
    kernel = _SLOPE * (1 + trends @ trends.T) + _BUMP * np.exp(-distances / (2 * _WIDTH**2))
    across = kernel[:known, known:]
    weights = np.linalg.solve(kernel[:known, :known] + _NOISE * np.eye(known), across)
    variances = np.diag(kernel)[known:] - (weights * across).sum(axis=0)
    return weights.T @ [best.reward - x.reward for x in near] - np.sqrt(np.maximum(variances, 0))
