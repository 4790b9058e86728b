"""The agent adjusts each unit's measured sensitivity, and a solver makes the plan from those.

That moves all units at once, and finds the right region. Swaps then refine the best plan.
"""

from collections.abc import Sequence

import numpy as np

from kerf.core.errors import KerfError
from kerf.core.space import Choice
from kerf.rl_agents import allocation
from kerf.rl_agents.baselines import starting_plans
from kerf.rl_agents.ddpg.agent import Agent
from kerf.rl_agents.migration import named_plan
from kerf.rl_agents.problem import Problem, Trial
from kerf.rl_agents.rl_helper import STATE_SIZE
from kerf.rl_agents.swaps import Swaps
from kerf.utils.arrays import Array, generator

_REACH = 2.0
"""An action of 0 divides a unit's sensitivity by e to this power, and 1 multiplies it so."""
_CANDIDATES = 16
"""The critic ranks this many noisy roll-outs for each one that is scored."""
_WIDENINGS = (1, 1, 1.5, 1.5, 2, 2, 3, 3, 4, 4, 6, 6)
"""Where a draw gives a known plan, as on short ladders, the next one is this much wider."""
_UPDATES = 8  # This many after each roll-out cost a fraction of scoring it.
_BASELINE_DECAY = 0.9  # Rewards rise as the search goes on, so only the last ten or so count.
_GAIN = 0.02
"""A smaller fall in the score is within its noise, so the agent neither looks again nor goes on."""


def ddpg(problem: Problem) -> None:
    if starting_plans(problem) is None:
        return
    search = _Search(problem)
    try:
        search.run()
    finally:  # A search that runs out of time has learned something too.
        problem.experience.actor, problem.experience.critic = search.agent.weights()


def adjusted_plan(problem: Problem, curves: Sequence[Array], actions: Array) -> Choice:
    """Plan as if each unit were as much more sensitive as its action says."""
    factors = np.exp(_REACH * (2 * actions - 1))
    return allocation.filled(problem.helper, [x * y for x, y in zip(curves, factors, strict=True)])


class _Search:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._actions = problem, np.full(len(problem.curves), 0.5)
        self._best = problem.score("sensitivity", self._plan(self._actions), whole=True)
        self._baseline, self._scale = self._best.reward, 0.05
        self._waiting: list[tuple[str, Array]] = []
        """These actions are tried before any more are drawn. Each comes with its source."""
        self.agent = _resumed_agent(problem)
        # A swap changes a few units, so it takes about as many roll-outs as there are units.
        half = (problem.rollouts - problem.spent) / 2
        self._end = problem.rollouts - half * (half >= len(self._actions))
        """The agent proposes until this many roll-outs are spent. If swaps follow, it also ends
        after a roll-out for each unit with no gain."""

    def _plan(self, actions: Array) -> Choice:
        return adjusted_plan(self._problem, self._problem.curves, actions)

    def run(self) -> None:
        problem, earlier = self._problem, self._problem.experience
        if earlier.naming_actor:
            given = (earlier.naming_actor, problem.options.ddpg.layer_norm)
            problem.score("saved agent", named_plan(problem.helper, *given), whole=True)
        self._look(trust=1.0)
        self._remember(self._actions, self._best)
        if earlier.actor:
            self._waiting.append(("saved agent", self.agent.act(self._states)[:, 0]))
        record, record_at, swaps = problem.best.divergence, 0, Swaps(problem)
        for rollout, _ in enumerate(problem.attempts()):
            if rollout - record_at >= problem.options.ddpg_patience:
                return
            if proposed := self._proposal(rollout):
                self._try(*proposed)
            else:
                rng = generator(problem.options.seed, "swap", rollout)
                problem.score("swap", swaps.proposal(rng))
            if problem.best.divergence < (1 - _GAIN) * record:
                record, record_at = problem.best.divergence, rollout

    def _try(self, source: str, actions: Array, choice: Choice) -> None:
        self._remember(actions, trial := self._problem.score(source, choice))
        if trial.divergence < self._best.divergence and not trial.dropped:
            self._actions, self._best = actions, trial
        has_gained = self._best.divergence < (1 - _GAIN) * self._seen
        if has_gained and self._problem.spent + 2 <= self._end:
            self._look(trust=0.5)
        self._learn(trial)

    def _look(self, trust: float) -> None:
        """See what each unit costs beside the others, and propose to go by that."""
        problem, choice = self._problem, self._best.choice
        self._states = problem.helper.states(problem.curves, choice, problem.in_context(choice))
        self._seen, self._seen_at = self._best.divergence, problem.spent
        called_for = 0.5 + self._states[:, -1] / (2 * _REACH)
        self._waiting.append(("ddpg", self._actions + trust * (called_for - self._actions)))

    def _proposal(self, rollout: int) -> tuple[str, Array, Choice] | None:
        """Return a new plan with its source and its actions, or None once the agent is done."""
        problem, options, agent = self._problem, self._problem.options, self.agent
        has_stalled = self._end < problem.rollouts and (
            problem.spent - self._seen_at >= len(self._actions)
        )
        if has_stalled or problem.spent >= self._end:
            return None
        while self._waiting:
            source, actions = self._waiting.pop()
            if problem.is_new(choice := self._plan(actions := actions.clip(0, 1))):
                return source, actions, choice
        rng = generator(options.seed, "rollout", rollout)
        fade = 0.3 ** (problem.spent / self._end)
        agent.perturb(fade * options.ddpg_parameter_noise)
        # The actor can't tell units with like states apart, and the best actions so far can.
        centre = (agent.act(self._states)[:, 0] + self._actions) / 2
        for widening in _WIDENINGS:
            spread = widening * fade * options.ddpg_action_noise * 2 ** rng.uniform(-1, 1)
            drawn = np.clip(centre + rng.normal(0, spread, (_CANDIDATES, len(centre))), 0, 1)
            values = agent.value(np.tile(self._states, (_CANDIDATES, 1)), drawn.reshape(-1, 1))
            actions = drawn[np.argmax(values.reshape(_CANDIDATES, -1).mean(axis=1))]
            if problem.is_new(choice := self._plan(actions)):
                return "ddpg", actions, choice
        self._end = 0  # All its draws are known.
        return None

    def _remember(self, actions: Array, trial: Trial) -> None:
        rewards = np.zeros(len(actions))
        rewards[-1] = trial.reward
        self.agent.remember(self._states, actions[:, None], rewards)

    def _learn(self, trial: Trial) -> None:
        """The actor is held near the best actions so far."""
        surprise = float(np.clip(trial.reward - self._baseline, -1, 1))
        self._baseline += (1 - _BASELINE_DECAY) * surprise
        self._scale += (1 - _BASELINE_DECAY) * (abs(surprise) + 1e-4 - self._scale)
        example = (self._states, self._actions[:, None])
        self.agent.learn(_UPDATES, self._baseline, self._scale, example)


def _resumed_agent(problem: Problem) -> Agent:
    """Return a new agent, or one with the weights that an earlier search left."""
    options, earlier = problem.options, problem.experience
    agent = earlier.agent = earlier.agent or Agent(STATE_SIZE, 1, options.ddpg, options.seed)
    agent.replay.clear()  # Rewards at another budget don't compare with those at this one.
    if earlier.actor:
        own, saved = [*agent.actor, *agent.critic], earlier.actor + earlier.critic
        if [tuple(weights.shape) for weights in own] != [weights.shape for weights in saved]:
            raise KerfError(f"The agent in {options.agent} is damaged. Leave --agent out.")
        agent.restore(earlier.actor, earlier.critic)
        agent.perturb(0)
    return agent
