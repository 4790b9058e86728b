"""The agent starts trained. It adjusts the units' sensitivities, and a solver makes the plan."""

import math

import numpy as np

from kerf.core.space import Choice, Score
from kerf.rl_agents import allocation, baselines
from kerf.rl_agents.ddpg.agent import Agent
from kerf.rl_agents.ddpg.learning import CANDIDATES, Learning, resumed_agent
from kerf.rl_agents.ddpg.trained import trained_actions
from kerf.rl_agents.problem import Problem, Trial
from kerf.rl_agents.survey import Survey, factors, surveyed
from kerf.utils.arrays import Array, generator

_WIDENINGS = (1, 1, 2, 2, 2, 4, 4)
"""Where a draw gives a known plan, as on short ladders, the next one is this much wider."""


def adjusting(problem: Problem) -> None:
    baselines.uniform(problem)
    baselines.global_ranking(problem)
    survey = surveyed(problem)
    if not any(problem.best.choice):
        return
    states = survey.facts.states()
    trained = trained_actions(states)
    if problem.can_probe_again:
        curves = baselines.probed_at(problem, survey.plan(trained))
        survey = Survey(problem.helper, curves, survey.facts)
    problem.score("sensitivity", allocation.exact(problem.helper, survey.curves))
    _score_as_refitted(problem, survey, factors(trained))
    first = problem.score("trained agent", allocation.exact(problem.helper, survey.scaled(trained)))
    agent, start = resumed_agent(problem, states.shape[1]), (trained, first)
    if problem.experience.actor:
        saved = agent.act(states)[:, 0]
        start = min(
            start,
            (saved, problem.score("saved agent", survey.plan(saved))),
            key=lambda pair: pair[1].divergence,
        )
    agent.pretrain(states, start[0][:, None], steps=300)
    try:
        _reinforce(problem, survey, agent, *start)
    finally:  # A search that runs out of time has learned something too.
        problem.experience.actor, problem.experience.critic = agent.weights()


def _score_as_refitted(problem: Problem, survey: Survey, weights: Array) -> None:
    """Score a plan by the geometric mean of its divergence and its units' weighted damages.

    A roll-out has no refit in order, so it overrates the errors that later layers can make up for.
    """
    measure = problem.divergence

    def blended(choice: Choice, *measured: float) -> Score:
        summed = max(float(survey.damages(choice) @ weights), 1e-12)
        return Score(*(math.sqrt(max(value, 0) * summed) for value in measured))

    problem.divergence = lambda choice, _: blended(choice, *measure(choice, math.inf))
    for choice, trial in problem.trials.items():
        subset, full = blended(choice, trial.subset, trial.divergence)
        problem.trials[choice] = trial._replace(subset=subset, divergence=full)


def _reinforce(problem: Problem, survey: Survey, agent: Agent, actions: Array, best: Trial) -> None:
    """The actor is held near the best actions so far, and the critic picks among noisy ones."""
    options, states = problem.options, survey.facts.states()
    learning = Learning(problem, agent)
    learning.remember(states, actions[:, None], best)
    for rollout, fade in learning.rollouts():
        rng, own = generator(options.seed, "rollout", rollout), agent.act(states)[:, 0]
        for widening in _WIDENINGS:
            spread = widening * np.maximum(fade * options.ddpg_action_noise, problem.helper.spacing)
            drawn = np.clip(own + rng.normal(0, spread, (CANDIDATES, len(own))), 0, 1)
            values = agent.value(np.tile(states, (CANDIDATES, 1)), drawn.reshape(-1, 1))
            tried = drawn[np.argmax(values.reshape(CANDIDATES, -1).mean(axis=1))]
            if (choice := survey.plan(tried)) not in problem.trials:
                break
        else:
            return
        trial = problem.score("ddpg", choice)
        if trial.divergence < best.divergence:
            actions, best = tried, trial
        learning.remember(states, tried[:, None], trial)
        learning.update(trial, (states, actions[:, None]))
