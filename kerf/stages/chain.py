"""Takes a model through its learners, one after another, and through one recovery."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kerf.core.errors import KerfError
from kerf.core.plan import Plan, Stage
from kerf.core.workload import Cost
from kerf.evaluation.subject import Job
from kerf.learners.base import Compressed, Learner, SearchingLearner
from kerf.learners.joint.learner import CHANNELS, Auto
from kerf.learners.registry import LAST, find_chain, find_learner
from kerf.recovery.fine_tuning import Figures, recover
from kerf.rl_agents.experience import Experience, SavedAgent, read_agents
from kerf.rl_agents.problem import Trial
from kerf.run.report import describe_stage
from kerf.stages.search import search

Levels = Mapping[str, float]
_BEFORE_ROUNDING = 0.75
"""The share of a chain's steps that train the pruned net while it is still float.

Masks are still moving then and BatchNorm is still there, and a grid could follow neither.
"""


@dataclass(frozen=True)
class Compression:
    compressed: Compressed
    plan: Plan
    stages: list[dict[str, Any]]
    """These and `recovery` are for the report."""
    recovery: Figures


class Chain:
    """The constructor checks every stage against the model, and does no work."""

    def __init__(self, job: Job, cost: Cost, plan: Plan | None) -> None:
        self.job, self._cost = job, cost
        names = list(find_chain(str(job.settings.learner)))
        self._given: dict[str, Levels | None] = dict.fromkeys(names)
        if plan is not None:
            self._given = dict(zip(names, (stage.levels for stage in plan.stages), strict=True))
        # A later stage's bytes can be judged only once the earlier ones have done their part.
        jobs = [job.changed(learner=name, max_bytes=None) for name in names]
        jobs[0] = job.changed(learner=names[0]) if names[1:] else job
        learners = [self._learner(each) for each in jobs]
        for learner, levels in zip(learners, self._given.values(), strict=True):
            learner.check(levels or {})
        self.first = learners[0]
        self._experience = {name: Experience() for name in names}
        self.agents: dict[str, SavedAgent] = {}
        """By learner, as each was after its first search."""
        if job.settings.agent and plan is None and job.settings.search == "ddpg":
            self._restore(Path(job.settings.agent).expanduser(), learners)

    def _learner(self, job: Job) -> Learner:
        return find_learner(str(job.settings.learner)).load()(job, self._cost)

    def _restore(self, path: Path, learners: Sequence[Learner]) -> None:
        saved, found = read_agents(path), False
        for name, learner in zip(self._experience, learners, strict=True):
            if name in saved and saved[name].units == [unit.name for unit in learner.units]:
                self._experience[name], found = saved[name].experience(self.job.settings), True
        if not found:
            raise KerfError(
                f"The agent in {path} searched for {', '.join(saved)} on other layers than this "
                "run has. Give the same model, learner and --deploy, or leave --agent out."
            )

    def search(
        self, learner: Learner, budget: float | None = None, rollouts: int | None = None
    ) -> tuple[dict[str, float], list[Trial]]:
        assert isinstance(learner, SearchingLearner)
        name = str(learner.job.settings.learner)
        experience = self._experience[name]
        if budget is not None:  # No later stage may trim the result to the user's own.
            self.job = self.job.changed(max_bytes=None)
        with self.job.console.timed("search"):
            found = search(learner, experience, budget, rollouts)
        if experience.actor:
            units = [unit.name for unit in learner.units]
            self.agents.setdefault(name, SavedAgent(units, experience.actor, experience.critic))
        return found

    def run(self) -> Compression:
        return self._through(self.first, self._given, self.job.finetune_steps, "")

    def realise(self, levels: Levels, steps: int, section: str) -> Compression:
        """For levels that the one learner's search found. `section` is of the checkpoint."""
        if not isinstance(self.first, Auto):
            return self._through(self.first, dict.fromkeys(self._given, levels), steps, section)
        stages = self.first.stages(levels)
        first: Learner | None = self.first.channels
        if first is None or CHANNELS not in stages:
            name = next(iter(stages))
            first = self._learner(self.job.planned_for(name).changed(name))
        return self._through(first, stages, steps, section)

    def _through(
        self, learner: Learner, given: Mapping[str, Levels | None], steps: int, section: str
    ) -> Compression:
        console, stages, entries = self.job.console, [], []
        compressed: Compressed | None = None
        recovery: Figures | None = None
        for index, (name, levels) in enumerate(given.items()):
            entry, part = find_learner(name), f"{section}stage{index}"
            if compressed is not None:
                if entry.place == LAST:
                    early = int(_BEFORE_ROUNDING * steps)
                    job, steps = learner.source.changed(part, finetune_steps=early), steps - early
                    with console.timed("recover"):
                        recovery = recover(job, compressed, time_share=0.5)
                learner = self._learner(self._later_job(name, part, compressed))
            if isinstance(learner, SearchingLearner):
                _ = learner.statistics  # All workers calibrate together.
            trials: Sequence[Trial] = ()
            if levels is None and entry.searching(learner.job.settings):
                levels, trials = self.search(learner)
            levels = learner.fixed_levels() if levels is None else levels
            with console.timed("apply"):
                compressed = _on_top_of(compressed, learner.apply(levels))
            options = {option: getattr(self.job.settings, option) for option in entry.options}
            stages.append(Stage(name, options, levels))
            entries.append((describe_stage(learner, levels, trials), compressed.figures))
        assert compressed is not None
        if not (entry.fine_tunes or self.job.settings.finetune_steps):
            steps = 0
        with console.timed("recover"):
            job = learner.source.changed(section, finetune_steps=steps)
            recovery = recover(job, compressed, recovery)
            if compressed.finish is not None:
                compressed.finish()
        return Compression(compressed, Plan(tuple(stages)), [a | b for a, b in entries], recovery)

    def _later_job(self, name: str, section: str, earlier: Compressed) -> Job:
        if isinstance(self.first, Auto):
            return self.job.planned_for(name, earlier.net).changed(section)
        return self.job.changed(section, earlier.net, learner=name)


def _on_top_of(earlier: Compressed | None, later: Compressed) -> Compressed:
    """Only the earlier stage knows which of the original's channels are left."""
    if earlier is None or not later.hints:
        return later
    return replace(
        later, hints=earlier.hints, rate_factor=(earlier.rate_factor + later.rate_factor) / 2
    )
