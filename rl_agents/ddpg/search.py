"""The agent starts from the best cheap plan, and then learns from its roll-outs."""

import math
from dataclasses import dataclass

import numpy as np

from kerf.core.errors import KerfError
from kerf.core.space import Choice
from kerf.rl_agents.baselines import starting_plans
from kerf.rl_agents.ddpg.agent import Agent
from kerf.rl_agents.problem import Problem, Trial
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import Array, generator

_UPDATES = 8  # This many after each roll-out cost a fraction of scoring it.
_BASELINE_DECAY = 0.9  # Rewards rise as the search goes on, so only the last ten or so count.
_ELITE = 6
"""The actor is held near this many of the best plans. Their mean is steadier than the best."""
_GAIN = 0.01
"""The search counts as stalled unless the score falls by this share, which is above its noise."""


@dataclass(frozen=True)
class Tactics:
    """The search adds these to plain DDPG. The ablation benchmark turns each one off."""

    pretrain: bool = True
    candidates: int = 16
    """The critic ranks this many plans for each one that is scored."""
    tolerance: float = 0.04
    """A plan is dropped if, on the subset, it is worse than the best by more than this share."""


def ddpg(problem: Problem, tactics: Tactics | None = None) -> None:
    if not starting_plans(problem):
        return
    agent = _prepared_agent(problem, tactics := tactics or Tactics())
    try:
        _reinforce(problem, agent, tactics)
    finally:  # A search that runs out of time has learned something too.
        problem.experience.actor, problem.experience.critic = agent.weights()


def _prepared_agent(problem: Problem, tactics: Tactics) -> Agent:
    helper, options, earlier = problem.helper, problem.options, problem.experience
    agent = earlier.agent or Agent(helper.state_size, 1, options.ddpg, options.seed)
    earlier.agent = agent
    agent.replay.clear()  # Rewards at another budget don't compare with those at this one.
    if earlier.actor:
        own, saved = [*agent.actor, *agent.critic], earlier.actor + earlier.critic
        if [tuple(weights.shape) for weights in own] != [weights.shape for weights in saved]:
            raise KerfError(f"The agent in {options.agent} is for another model. Leave it out.")
        agent.restore(earlier.actor, earlier.critic)
        agent.perturb(0)
        problem.score("saved agent", helper.plan(_own_actions(helper, agent)))
    for trial in problem.trials.values():
        _remember(agent, helper, trial)
    if tactics.pretrain:
        agent.pretrain(*_episode(helper, problem.best.choice), steps=300)
    return agent


def _reinforce(problem: Problem, agent: Agent, tactics: Tactics) -> None:
    helper, options = problem.helper, problem.options
    baseline, scale = problem.best.reward, 0.05
    record, record_at = math.inf, 0
    for rollout, _ in enumerate(problem.attempts()):
        if problem.best.divergence < (1 - _GAIN) * record:
            record, record_at = problem.best.divergence, rollout
        if rollout - record_at >= options.ddpg_patience:
            break
        fade = 0.3 ** (problem.spent / problem.rollouts)
        agent.perturb(fade * options.ddpg_parameter_noise)
        rng = generator(options.seed, "rollout", rollout)
        noise = fade * options.ddpg_action_noise * 2 ** rng.uniform(-1, 1)
        choice = _propose(problem, agent, noise, tactics.candidates, rng)
        if choice is None:
            break
        trial = problem.score("ddpg", choice, tactics.tolerance)
        _remember(agent, helper, trial)
        surprise = float(np.clip(trial.reward - baseline, -1, 1))
        baseline += (1 - _BASELINE_DECAY) * surprise
        scale += (1 - _BASELINE_DECAY) * (abs(surprise) + 1e-4 - scale)
        agent.learn(_UPDATES, baseline, scale, _elite(problem) if tactics.pretrain else None)


def _propose(
    problem: Problem, agent: Agent, noise: float, count: int, rng: np.random.Generator
) -> Choice | None:
    """Return the critic's favourite of some noisy roll-outs, or None if all are known."""
    helper = problem.helper
    actions = _own_actions(helper, agent)
    # A plan that differs in a few units tells the critic which of them mattered.
    share = min(1.0, max(4 / len(actions), 0.15))
    for widening in (1, 1, 2, 2, 4, 16):
        spread = widening * np.maximum(noise, 0.6 * helper.spacing)
        moved = rng.random((count, len(actions))) < share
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


def _remember(agent: Agent, helper: RLHelper, trial: Trial) -> None:
    rewards = np.zeros(len(trial.choice))
    rewards[-1] = trial.reward
    agent.remember(*_episode(helper, trial.choice), rewards)
