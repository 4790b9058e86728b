"""A run's searches share what each has learned, and start from a saved agent if there is one."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kerf.config.settings import Settings
from kerf.core.errors import KerfError
from kerf.core.space import Choice
from kerf.learners.base import Levels, Planner
from kerf.recovery.compressed import Compressed
from kerf.rl_agents.baselines import SPARE, starting_plans
from kerf.rl_agents.experience import Experience, SavedAgent, read_agents
from kerf.rl_agents.problem import Problem, Trial
from kerf.rl_agents.searches import SEARCHES
from kerf.stages.finalists import affordable_finalists, compared
from kerf.stages.search import default_rollouts, search, search_options


class _Winner(NamedTuple):
    planner: Planner
    levels: Levels
    refitted: Compressed | None


class Searcher:
    def __init__(self, settings: Settings, planners: Sequence[Planner], fine_tunes: bool) -> None:
        self._options, self._rollouts = search_options(settings), settings.rollouts
        self._fine_tunes = fine_tunes
        self._experience = {planner.name: Experience() for planner in planners}
        self._winner: _Winner | None = None
        self.method: Callable[[Problem], object] = SEARCHES[settings.search]
        self.agents: dict[str, SavedAgent] = {}
        """This holds each learner's agent as it was after its first search."""

    def restore(self, path: Path, planners: Sequence[Planner]) -> None:
        """An agent serves any model, but one that went by index only the same units."""
        saved, found = read_agents(path.expanduser()), False
        for planner in planners:
            agent, units = saved.get(planner.name), [unit.name for unit in planner.units]
            if agent and (not agent.by_index or agent.units == units):
                self._experience[planner.name] = agent.experience(path, self._options.ddpg.hidden)
                found = True
            elif agent and set(agent.units) < set(units):
                planner.execution.console.warn(
                    f"The agent in {path} knows only some of what {planner.name} now searches, so "
                    "the search starts without it."
                )
                found = True
        if not found:
            raise KerfError(
                f"The agent in {path} searched for {', '.join(saved)} on other layers than this "
                "run has. Give the same model, learner and --deploy, or leave --agent out."
            )

    def rollouts(self, planner: Planner) -> int:
        return self._rollouts or default_rollouts(planner)

    def at_share(
        self, planner: Planner, budget: float, rollouts: int | None, quick: bool
    ) -> tuple[Levels, Sequence[Trial]]:
        """Search at this share of the cost. A `quick` search scores only the cheap plans."""
        rollouts = rollouts or self.rollouts(planner)
        rollouts = min(rollouts, 3 * len(planner.units) + SPARE) if quick else rollouts
        method = starting_plans if quick else self.method
        choices, trials = self._search(planner, method, rollouts, self._deadline(planner), budget)
        return planner.space.levels(choices[0]), trials

    def at_budget(
        self, planner: Planner, carry_out: Callable[[Levels, str], Compressed]
    ) -> tuple[Levels, Sequence[Trial]]:
        """Search at the user's budgets, and choose among the finalists once they are refitted."""
        rollouts, deadline = self.rollouts(planner), self._deadline(planner)
        choices, trials = self._search(planner, self.method, rollouts, deadline)
        most, devices = (
            affordable_finalists(planner, choices[0], rollouts),
            planner.execution.devices,
        )
        # Fine-tuning evens out most of what the refit leaves between good plans.
        found = compared(
            planner, choices, min(most, 2) if self._fine_tunes else most, deadline, carry_out
        )
        levels = devices.share({} if devices.worker else planner.final_levels(found.best))
        carried_out = planner.within_rules(planner.levels_of(found.best))
        self._winner = _Winner(planner, carried_out, found.refitted)
        planner.end_search()
        return levels, [x._replace(refitted=found.divergences.get(x.choice)) for x in trials]

    def take_refitted(self, planner: Planner, levels: Levels) -> Compressed | None:
        """Hand over the winning finalist, if it has these levels and so needs no second refit."""
        winner, self._winner = self._winner, None
        is_same = winner and winner.planner is planner and winner.levels == levels
        return winner.refitted if winner and is_same else None

    def _deadline(self, planner: Planner) -> float:
        """Fine-tuning wins more from a second than the search does."""
        return planner.execution.clock.deadline(0.3 if self._fine_tunes else 0.6)

    def _search(
        self,
        planner: Planner,
        method: Callable[[Problem], object],
        rollouts: int,
        deadline: float,
        budget: float | None = None,
    ) -> tuple[list[Choice], list[Trial]]:
        experience = self._experience[planner.name]
        found = search(planner, method, self._options, rollouts, experience, deadline, budget)
        if experience.actor:
            agent = SavedAgent([x.name for x in planner.units], experience.actor, experience.critic)
            self.agents.setdefault(planner.name, agent)
        return found
