"""A chain takes a model through its learners, one after another, and through one recovery."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from kerf.config.settings import Settings
from kerf.core.budgets import Budgets
from kerf.core.errors import KerfError
from kerf.core.execution import Execution
from kerf.core.plan import Plan, Stage
from kerf.core.report import RecoveryReport, StageReport
from kerf.evaluation.job import Job
from kerf.learners.base import BaseLearner, Levels, Planner
from kerf.learners.registry import LAST, find_chain, find_learner, learner_class
from kerf.nets.net import Net
from kerf.recovery.compressed import Compressed
from kerf.recovery.fine_tuning import RecoveryOptions, joined, recover
from kerf.rl_agents.experience import Experience, SavedAgent, read_agents
from kerf.rl_agents.problem import Trial
from kerf.run.report import describe_stage
from kerf.stages.search import default_rollouts, search, search_options
from kerf.targets.deployment import Deployment
from kerf.utils.text import gist

_BEFORE_ROUNDING = 0.75
"""This share of a chain's steps trains the pruned net while it is still float.

Masks are still moving then and BatchNorm is still there, and a grid could follow neither.
"""


@dataclass(frozen=True)
class Compression:
    compressed: Compressed
    plan: Plan
    stages: list[StageReport]
    recovery: RecoveryReport


class Chain:
    """The constructor checks every stage against the model, and does no work."""

    def __init__(
        self,
        settings: Settings,
        plan: Plan | None,
        job: Job,
        deployment: Deployment,
        execution: Execution,
    ) -> None:
        self.job, self.deployment, self.execution = job, deployment, execution
        self._settings, self._entries = settings, find_chain(str(settings.learner))
        self._search, self._recovery = search_options(settings), settings.pick(RecoveryOptions)
        self.steps = self._recovery.steps(job)
        self._given: dict[str, Levels | None] = dict.fromkeys(self._entries)
        if plan is not None:
            self._given = dict(zip(self._entries, (s.levels for s in plan.stages), strict=True))
        starts = settings.agent and plan is None and settings.search == "ddpg"
        saved = read_agents(Path(str(settings.agent)).expanduser()) if starts else {}
        for agent in saved.values():
            self._search = replace(self._search, ddpg_state=agent.state)
        planners = self._checked_planners()
        if any(p.has_new_levels and self._entries[p.name].searching(p.budgets) for p in planners):
            # A checkpoint of the first release holds scores by the places of other levels.
            self.execution = execution.section("levels2")
            planners = self._checked_planners()
        self.first = planners[0]
        self._settings = replace(settings, **self.first.stage_options())
        self._experience = {name: Experience() for name in self._entries}
        self.agents: dict[str, SavedAgent] = {}
        """This holds each learner's agent as it was after its first search."""
        if starts:
            self._restore(saved, planners)

    def _checked_planners(self) -> list[Planner]:
        planners: list[Planner] = []
        for name, levels in self._given.items():
            # A later stage's bytes and new layers are known only once the earlier ones have run.
            budgets = (
                replace(self._budgets(name), max_bytes=None) if planners else self._budgets(name)
            )
            planners.append(self._planner(name, self.job, budgets, self.execution))
            known = not any(getattr(each, "adds_layers", False) for each in planners[:-1])
            planners[-1].check(levels if levels and known else {})
        return planners

    def _budgets(self, name: str) -> Budgets:
        """A budget that two of the chain's learners take is for the later one."""
        if name not in self._entries:
            return self.first.handed_on()
        owners = {flag: each for each, entry in self._entries.items() for flag in entry.budgets}
        own = {flag: getattr(self._settings, flag) for flag in owners if owners[flag] == name}
        if self._given[name] is None:
            return Budgets(**own)
        # Trimming can still keep a size. A time is only checked, on the file.
        return replace(Budgets(**own), keep_latency=None, levels_given=True)

    def _planner(self, name: str, job: Job, budgets: Budgets, execution: Execution) -> Planner:
        kind, rollouts = learner_class(name), self.rollouts(job)
        options = self._settings.pick(
            kind.Options,
            finetune_steps=self.steps,
            rollouts=rollouts,
            ddpg_state=self._search.ddpg_state,
        )
        return kind(name, job, budgets, options, self.deployment, execution)

    def rollouts(self, job: Job) -> int:
        return self._settings.rollouts or default_rollouts(job, self._search)

    def _restore(self, saved: Mapping[str, SavedAgent], planners: Sequence[Planner]) -> None:
        """A portable agent serves any model, and one with an index only the same units."""
        path, found = Path(str(self._settings.agent)), False
        for planner in planners:
            agent, units = saved.get(planner.name), [unit.name for unit in planner.units]
            grown = planner.has_new_levels or planner.job.net.origin is not None
            if agent and (self._search.starts_trained or agent.units == units):
                self._experience[planner.name] = agent.experience(path, self._search.ddpg.hidden)
                found = True
            elif agent and grown and set(agent.units) < set(units):
                self.execution.console.warn(
                    f"The agent in {path} knows only some of what {planner.name} now searches, so "
                    "the search starts without it."
                )
                found = True
        if not found:
            raise KerfError(
                f"The agent in {path} searched for {', '.join(saved)} on other layers than this "
                "run has. Give the same model, learner and --deploy, or leave --agent out."
            )

    def plan(
        self, planner: Planner, budget: float | None = None, rollouts: int | None = None
    ) -> tuple[Levels, Sequence[Trial]]:
        """Return the saved levels, the fixed ones, or a search's, with its trials."""
        if (levels := self._given[planner.name]) is not None:
            return levels, ()
        if budget is None and not self._entries[planner.name].searching(planner.budgets):
            return planner.fixed_levels(), ()
        experience, rollouts = (
            self._experience[planner.name],
            rollouts or self.rollouts(planner.job),
        )
        # Fine-tuning wins more from a second than the search does.
        time_share = 0.3 if self.steps else 0.6
        with self.execution.console.timed("search"):
            found = search(planner, self._search, rollouts, experience, time_share, budget)
        if experience.actor:
            units, weights = [u.name for u in planner.units], (experience.actor, experience.critic)
            agent = SavedAgent(units, *weights, self._search.ddpg_state)
            self.agents.setdefault(planner.name, agent)
        return found

    def run(self) -> Compression:
        return self.realise(*self.plan(self.first), self.steps)

    def realise(
        self, levels: Levels, trials: Sequence[Trial], steps: int, section: str = ""
    ) -> Compression:
        """Carry out the first planner's levels and any later stages, in a checkpoint section."""
        first, method = self.first, self._search.search
        stages: dict[str, Levels | None] = {**first.stages(levels)}
        stages |= {name: given for name, given in self._given.items() if name != first.name}
        delegated = first.name not in stages
        compression = self._through(stages, steps, section or ("try0" if delegated else ""))
        entry = describe_stage(first, levels, method, trials)
        if delegated:  # The stages that follow list the units.
            compression.stages.insert(0, entry | {"units": [], "tries": []})
        else:
            compression.stages[0] |= entry
        return compression

    def _through(self, given: Mapping[str, Levels | None], steps: int, section: str) -> Compression:
        console, stages, entries = self.execution.console, [], []
        name = next(iter(given))
        learner = self.first.first_learner(name) or self._learner(name, self.job, name)
        compressed: Compressed | None = None
        earlier: RecoveryReport | None = None
        for index, (name, levels) in enumerate(given.items()):
            entry, part = find_learner(name), f"{section}stage{index}"
            if compressed is not None:
                if entry.place == LAST:
                    early = int(_BEFORE_ROUNDING * steps)
                    earlier, steps = (
                        self._recover(learner, compressed, early, part, 0.0, 0.5),
                        steps - early,
                    )
                learner = self._learner(name, self.job.with_net(compressed.net), part)
            levels, trials = self.plan(learner) if levels is None else (levels, ())
            learner.check(levels if self._given.get(name) else {})
            if self._given.get(name) is not None:
                _note_unnamed(learner, levels, is_last=index == len(given) - 1)
            with console.timed("apply"):
                compressed = _on_top_of(compressed, learner.apply(levels))
            _check_finite(name, self.job.net, compressed.net)
            options = {option: getattr(self._settings, option) for option in entry.options}
            options = {option: value for option, value in options.items() if value is not None}
            stages.append(Stage(name, options, levels))
            entries.append(
                (describe_stage(learner, levels, self._search.search, trials), compressed.figures)
            )
        assert compressed is not None
        steps = steps if entry.fine_tunes or self._recovery.finetune_steps else 0
        settled = (earlier or {}).get("divergence_after", 0.0)
        recovery = joined(
            earlier, self._recover(learner, compressed, steps, section, settled, 0.95)
        )
        if compressed.finish is not None:
            with console.timed("recover"):
                compressed.finish()
        reports = [cast(StageReport, {**report, **figures}) for report, figures in entries]
        return Compression(compressed, Plan(tuple(stages)), reports, recovery)

    def _learner(self, name: str, job: Job, section: str) -> BaseLearner:
        learner = self._planner(name, job, self._budgets(name), self.execution.section(section))
        assert isinstance(learner, BaseLearner)
        return learner

    def _recover(
        self, learner: BaseLearner, compressed: Compressed, steps: int, section: str, *timing: float
    ) -> RecoveryReport:
        execution = learner.execution.section(section)
        with execution.console.timed("recover"):
            return recover(learner.source, compressed, steps, self._recovery, execution, *timing)


def _note_unnamed(learner: BaseLearner, levels: Levels, is_last: bool) -> None:
    """Say which units a saved plan leaves out. Before the last stage, a later one may take them."""
    unnamed = [unit for unit in learner.units if unit.name not in levels]
    learner.skipped |= {unit.name: "the plan doesn't name it" for unit in unnamed}
    if unnamed and is_last:
        sizes = {id(w): math.prod(w.shape) for unit in unnamed for w in unit.variables}
        share = sum(sizes.values()) / learner.job.net.model.count_params()
        names = gist(", ".join(unit.name for unit in unnamed), 120)
        learner.execution.console.warn(
            f"The plan doesn't name {names}, so {learner.name} leaves {share:.0%} of the model's "
            "weights as they are. Add them to the plan, or leave --plan out to search again."
        )


def _check_finite(name: str, original: Net, net: Net) -> None:
    for path, weight in net.weights.items():
        # An original may hold infinities on purpose, such as those of a mask.
        if not _is_finite(weight) and (
            path not in original.weights or _is_finite(original.weights[path])
        ):
            raise KerfError(
                f"{name} gave {path!r} values that are not finite, so there is no result. Look "
                "for extreme values in the data, and check --input_scale and --input_offset."
            )


def _is_finite(weight: Any) -> bool:
    return "float" not in weight.dtype or bool(np.isfinite(weight.numpy()).all())


def _on_top_of(earlier: Compressed | None, later: Compressed) -> Compressed:
    """Only the earlier stage knows which of the original's channels are left."""
    if earlier is None or not later.hints:
        return later
    factor = (earlier.rate_factor + later.rate_factor) / 2
    return replace(later, hints=earlier.hints, rate_factor=factor)
