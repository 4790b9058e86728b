"""With the one-hot index as its state, the agent names each unit's level, and starts untrained."""

import numpy as np

from kerf.core.space import Choice
from kerf.rl_agents.baselines import starting_plans
from kerf.rl_agents.ddpg.agent import Agent
from kerf.rl_agents.ddpg.learning import CANDIDATES, Learning, resumed_agent
from kerf.rl_agents.problem import Problem
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import Array, generator

_TOLERANCE = 0.04
"""A plan is dropped if, on the subset, it is worse than the best by more than this share."""
_ELITE = 6
"""The actor is held near this many of the best plans. Their mean is steadier than the best."""


def naming(problem: Problem) -> None:
    if not starting_plans(problem):
        return
    helper, agent = problem.helper, resumed_agent(problem, problem.helper.state_size)
    if problem.experience.actor:
        problem.score("saved agent", helper.plan(_own_actions(helper, agent)))
    learning = Learning(problem, agent)
    for trial in problem.trials.values():
        learning.remember(*_episode(helper, trial.choice), trial)
    agent.pretrain(*_episode(helper, problem.best.choice), steps=300)
    try:
        _reinforce(problem, agent, learning)
    finally:  # A search that runs out of time has learned something too.
        problem.experience.actor, problem.experience.critic = agent.weights()


def _reinforce(problem: Problem, agent: Agent, learning: Learning) -> None:
    for rollout, fade in learning.rollouts():
        rng = generator(problem.options.seed, "rollout", rollout)
        noise = fade * problem.options.ddpg_action_noise * 2 ** rng.uniform(-1, 1)
        choice = _propose(problem, agent, noise, rng)
        if choice is None:
            break
        trial = problem.score("ddpg", choice, _TOLERANCE)
        learning.remember(*_episode(problem.helper, choice), trial)
        learning.update(trial, _elite(problem))


def _propose(
    problem: Problem, agent: Agent, noise: float, rng: np.random.Generator
) -> Choice | None:
    """Return the critic's favourite of some noisy roll-outs, or None if all are known."""
    helper = problem.helper
    actions = _own_actions(helper, agent)
    # A plan that differs in a few units tells the critic which of them mattered.
    share = min(1.0, max(4 / len(actions), 0.15))
    for widening in (1, 1, 2, 2, 4, 16):
        spread = widening * np.maximum(noise, 0.6 * helper.spacing)
        moved = rng.random((CANDIDATES, len(actions))) < share
        plans = helper.plans(actions + moved * rng.normal(0, spread, moved.shape))
        if fresh := [choice for choice in dict.fromkeys(plans) if choice not in problem.trials]:
            values = agent.value(*_episode(helper, *fresh))
            return fresh[int(np.argmax(values.reshape(len(fresh), -1).mean(axis=1)))]
    return None


def _own_actions(helper: RLHelper, agent: Agent) -> Array:
    return helper.play(lambda states: agent.act(states)[:, 0], 1)[0]


def _elite(problem: Problem) -> tuple[Array, Array]:
    """The best plan counts twice, and stands in for any that are far behind it."""
    best, *others = sorted(problem.trials.values(), key=lambda t: (t.dropped, t.divergence))
    near = [trial for trial in others[: _ELITE - 1] if trial.divergence < 1.1 * best.divergence]
    chosen = [*near, *[best] * (_ELITE + 1 - len(near))]
    return _episode(problem.helper, *(trial.choice for trial in chosen))


def _episode(helper: RLHelper, *choices: Choice) -> tuple[Array, Array]:
    """Return the states and actions of these plans, one plan after another."""
    actions = np.concatenate([helper.actions(choice) for choice in choices])
    return helper.states(*choices), actions[:, None]
