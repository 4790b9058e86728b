"""A roll-out can't tell good plans apart for sure, so the last few are carried out and compared."""

import numpy as np

from kerf.core.space import Choice
from kerf.rl_agents.problem import Problem

_CHEAP = ("uniform", "global", "sensitivity")
_MOST = 12
_HOPELESS = 1.5
"""The refit seldom puts a plan first that scored this many times the best one's."""
_APART, _PENALTY = 0.05, 0.15
"""Plans whose actions are nearer on average refit alike, and count as up to this much worse."""


def promising(problem: Problem) -> list[Choice]:
    """Return the best plan, `sensitivity`'s, the best cheap one, and others that differ from those.

    No score rules `sensitivity`'s out. Where layers are too wide for a roll-out to imitate the
    refit, errors multiply in the score, and only add up in the refitted model.

    The others go by the geometric mean of the score and of what their units cost alone, which
    foretells the refitted divergence better than either does.
    """
    best, helper = problem.best, problem.helper
    limit = max(_HOPELESS * best.divergence, 0)  # Rounding can take a perfect score below zero.
    near = [trial for trial in problem.trials.values() if trial.divergence <= limit]
    cheap = [trial for trial in near if trial.source.startswith(_CHEAP)]
    solved = [trial for trial in problem.trials.values() if trial.source == "sensitivity"]
    chosen = [best, *(min(x, key=lambda trial: trial.divergence) for x in (solved, cheap) if x)]
    choices, guesses = np.array([x.choice for x in near]), np.array([x.divergence for x in near])
    if problem.curves:
        guesses = np.sqrt(np.maximum(guesses, 0) * problem.alone(choices).sum(axis=1))
    for _ in range(min(len(near), _MOST)):
        moves = np.abs(choices[:, None] - [trial.choice for trial in chosen]) * helper.spacing
        distances = moves.mean(axis=2).min(axis=1)
        worse = 1 + _PENALTY * np.maximum(1 - distances / _APART, 0)
        chosen.append(near[int(np.argmin(np.where(distances > 0, worse * guesses, np.inf)))])
    return [*dict.fromkeys(trial.choice for trial in chosen)]
