"""The agent's search: start from the best cheap plan, then reinforce."""

import dataclasses

import numpy as np

from kerf.core.settings import Settings
from kerf.core.space import Choice
from kerf.rl_agents import baselines
from kerf.rl_agents.ddpg.agent import Agent, AgentSettings
from kerf.rl_agents.problem import Problem, Trial
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import Array, generator

_CANDIDATES = 12
"""Plans that the critic ranks for each one that is scored."""
_UPDATES = 16
_BASELINE_DECAY = 0.9


def agent_settings(settings: Settings) -> AgentSettings:
    names = [field.name for field in dataclasses.fields(AgentSettings)]
    return AgentSettings(**{name: getattr(settings, f"ddpg_{name}") for name in names})


def ddpg(problem: Problem) -> None:
    helper, settings = problem.helper, problem.settings
    baselines.uniform(problem)
    baselines.global_ranking(problem)
    baselines.sensitivity(problem)
    if not any(problem.best.choice):
        return  # The budget asks for nothing.

    agent = Agent(helper.state_size, 1, agent_settings(settings), settings.seed)
    for trial in problem.trials.values():
        _remember(agent, helper, trial)
    agent.pretrain(*_episode(helper, problem.best.choice), steps=400)
    baseline, scale = problem.best.reward, 0.05
    rollouts = problem.rollouts - len(problem.trials)
    for rollout in problem.console.track(range(rollouts), "search"):
        fade = 0.25 ** (rollout / rollouts)
        agent.perturb(fade * settings.ddpg_parameter_noise)
        rng = generator(settings.seed, "rollout", rollout)
        choice = _propose(problem, agent, fade * settings.ddpg_action_noise, rng)
        if choice is None:
            break
        trial = problem.score("ddpg", choice)
        _remember(agent, helper, trial)
        surprise = float(np.clip(trial.reward - baseline, -1, 1))
        baseline += (1 - _BASELINE_DECAY) * surprise
        scale += (1 - _BASELINE_DECAY) * (abs(surprise) + 1e-4 - scale)
        agent.learn(_UPDATES, baseline, scale, _episode(helper, problem.best.choice))


def _propose(
    problem: Problem, agent: Agent, noise: float, rng: np.random.Generator
) -> Choice | None:
    """The critic's favourite among noisy roll-outs, or None if even wild ones are all known."""
    helper = problem.helper
    actions = helper.play(lambda states: agent.act(states)[:, 0], 1)
    # A plan that differs in a few units tells the critic which of them mattered.
    share = min(1.0, max(4 / actions.shape[1], 0.15))
    for widening in (1, 2, 4, 16):
        spread = widening * np.maximum(noise, 0.6 * helper.spacing)
        moved = rng.random((_CANDIDATES, actions.shape[1])) < share
        noisy = actions + moved * rng.normal(0, spread, moved.shape)
        fresh = [c for c in dict.fromkeys(map(helper.plan, noisy)) if c not in problem.trials]
        if fresh:
            states, taken = zip(*(_episode(helper, choice) for choice in fresh), strict=True)
            values = agent.value(np.concatenate(states), np.concatenate(taken))
            return fresh[int(np.argmax(values.reshape(len(fresh), -1).mean(axis=1)))]
    return None


def _episode(helper: RLHelper, choice: Choice) -> tuple[Array, Array]:
    return helper.states(choice), helper.actions(choice)[:, None]


def _remember(agent: Agent, helper: RLHelper, trial: Trial) -> None:
    rewards = np.zeros(len(trial.choice))
    rewards[-1] = trial.reward
    agent.remember(*_episode(helper, trial.choice), rewards)
