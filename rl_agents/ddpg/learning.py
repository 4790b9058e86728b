"""An agent learns from each roll-out in the same way, whatever its actions mean."""

import math
from collections.abc import Iterator

import numpy as np

from kerf.core.errors import KerfError
from kerf.rl_agents.ddpg.agent import Agent
from kerf.rl_agents.problem import Problem, Trial
from kerf.utils.arrays import Array

CANDIDATES = 16
"""The critic ranks this many noisy roll-outs for each one that is scored."""
_UPDATES = 8  # This many after each roll-out cost a fraction of scoring it.
_BASELINE_DECAY = 0.9  # Rewards rise as the search goes on, so only the last ten or so count.
_GAIN = 0.01
"""The search counts as stalled unless the score falls by this share, which is above its noise."""


def resumed_agent(problem: Problem, state_size: int) -> Agent:
    """Return a new agent, or one with the weights that an earlier search left."""
    options, earlier = problem.options, problem.experience
    agent = earlier.agent = earlier.agent or Agent(state_size, 1, options.ddpg, options.seed)
    agent.replay.clear()  # Rewards at another budget don't compare with those at this one.
    if earlier.actor:
        own, saved = [*agent.actor, *agent.critic], earlier.actor + earlier.critic
        if [tuple(weights.shape) for weights in own] != [weights.shape for weights in saved]:
            raise KerfError(f"The agent in {options.agent} is for another model. Leave it out.")
        agent.restore(earlier.actor, earlier.critic)
        agent.perturb(0)
    return agent


class Learning:
    def __init__(self, problem: Problem, agent: Agent) -> None:
        self._problem, self._agent = problem, agent
        self._baseline, self._scale = problem.best.reward, 0.05

    def rollouts(self) -> Iterator[tuple[int, float]]:
        """Perturb the actor, and yield the roll-out's number and what is left of the noise."""
        problem, record, record_at = self._problem, math.inf, 0
        for rollout, _ in enumerate(problem.attempts()):
            if problem.best.divergence < (1 - _GAIN) * record:
                record, record_at = problem.best.divergence, rollout
            if rollout - record_at >= problem.options.ddpg_patience:
                return
            fade = 0.3 ** (problem.spent / problem.rollouts)
            self._agent.perturb(fade * problem.options.ddpg_parameter_noise)
            yield rollout, fade

    def remember(self, states: Array, actions: Array, trial: Trial) -> None:
        rewards = np.zeros(len(states))
        rewards[-1] = trial.reward
        self._agent.remember(states, actions, rewards)

    def update(self, trial: Trial, example: tuple[Array, Array]) -> None:
        """Learn after this trial, with the actor held near the example's states and actions."""
        surprise = float(np.clip(trial.reward - self._baseline, -1, 1))
        self._baseline += (1 - _BASELINE_DECAY) * surprise
        self._scale += (1 - _BASELINE_DECAY) * (abs(surprise) + 1e-4 - self._scale)
        self._agent.learn(_UPDATES, self._baseline, self._scale, example)
