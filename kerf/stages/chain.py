"""A chain takes a model through its learners, one after another, and through one recovery."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from kerf.config.settings import Settings
from kerf.core.budgets import Budgets
from kerf.core.errors import KerfError
from kerf.core.execution import Execution
from kerf.core.plan import Plan, Stage
from kerf.core.report import LearnerFigures, RecoveryReport, StageReport
from kerf.core.rules import level_key
from kerf.evaluation.job import Job
from kerf.learners.base import BaseLearner, Levels, Planner
from kerf.learners.registry import LAST, find_chain, find_learner, learner_class
from kerf.nets.net import Net
from kerf.recovery import block_fitting
from kerf.recovery.compressed import Compressed
from kerf.recovery.fine_tuning import (
    LABEL,
    RecoveryOptions,
    damage,
    is_near,
    is_unharmed,
    joined,
    recover,
)
from kerf.recovery.prepared import PreparedModel
from kerf.rl_agents.problem import Trial
from kerf.run.report import describe_stage
from kerf.stages.searcher import Searcher
from kerf.targets.deployment import Deployment
from kerf.utils.text import gist

_BEFORE_ROUNDING = 0.75
"""This share of a chain's steps trains the pruned net while it is still float.

Masks are still moving then and BatchNorm is still there, and a grid could follow neither.
"""
_LOOK_AT_THE_DATA = (
    "Look for extreme values in the data, and check --input_scale and --input_offset."
)


@dataclass(frozen=True)
class Compression:
    prepared: PreparedModel
    compressed: Compressed
    """This is the refitted net, or after `Chain.fit` the better of that and the trained one."""
    job: Job
    execution: Execution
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
        own_loop: bool = False,
    ) -> None:
        """With `own_loop` the user trains the prepared model, and the chain trains nothing."""
        self.own_loop = own_loop
        self.before_long_work: Callable[[], None] = lambda: None
        """This is called before each search and each training."""
        self.job, self.deployment, self.execution = job, deployment, execution
        self._settings, self._entries = settings, find_chain(str(settings.learner))
        self._recovery = settings.pick(RecoveryOptions)
        self.steps = settings.finetune_steps or 0 if own_loop else self._recovery.steps(job)
        self._block_steps = settings.block_steps or 0
        if settings.block_steps is None and not (own_loop or self.steps):
            self._block_steps = block_fitting.default_steps(job)
        elif self._block_steps and not block_fitting.can_fit_blocks(job):
            raise KerfError(
                "--block_steps is for a Functional or Sequential model that takes one (height, "
                "width, channels) image, or for a language model that will generate. Leave the "
                "flag out; fine-tuning serves any model."
            )
        self._given: dict[str, Levels | None] = dict.fromkeys(self._entries)
        if plan is not None:
            self._given = dict(zip(self._entries, (s.levels for s in plan.stages), strict=True))
        planners = self._checked_planners()
        self.first = planners[0]
        self._settings = replace(settings, **self.first.stage_options())
        self.searcher = Searcher(settings, planners, fine_tunes=bool(self.steps))
        if settings.agent and plan is None and settings.search == "ddpg":
            self.searcher.restore(Path(settings.agent), planners)

    def _checked_planners(self) -> list[Planner]:
        planners: list[Planner] = []
        for name, levels in self._given.items():
            # A later stage's bytes and new layers are known only once the earlier ones have run.
            budgets = (
                replace(self._budgets(name), max_bytes=None) if planners else self._budgets(name)
            )
            planners.append(self._planner(name, self.job, budgets, self.execution))
            known = not any(getattr(each, "adds_layers", False) for each in planners[:-1])
            planner = planners[-1]
            planner.check(
                planner.within_rules(planner.expanded(levels) if levels and known else {})
            )
        self._warn_of_idle_rules(planners)
        return planners

    def _warn_of_idle_rules(self, planners: Sequence[Planner]) -> None:
        rules, warn = self.job.rules, self.execution.console.warn
        keys = {level_key(unit.level_name) for x in planners if rules for unit in x.units}
        keys |= {"bits"} if any(entry.delegates for entry in self._entries.values()) else set()
        for number, rule in enumerate(rules, 1):
            for key in rule.bounds.keys() - keys:
                warn(f"In rule {number}, {key} has no effect: this run chooses no {key}.")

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
        kind = learner_class(name)
        options = self._settings.pick(kind.Options, finetune_steps=self.steps or self.own_loop)
        return kind(name, job, budgets, options, self.deployment, execution)

    def plan(
        self,
        planner: Planner,
        budget: float | None = None,
        rollouts: int | None = None,
        quick: bool = False,
    ) -> tuple[Levels, Sequence[Trial]]:
        """Return the saved levels, the fixed ones, or a search's, with its trials.

        `budget` stands in for the user's, as a share on the scale of the planner's space. Such a
        search has no finalists, and a `quick` one scores only the cheap plans.
        """
        if (levels := self._given[planner.name]) is not None:
            return planner.expanded(levels), ()
        if budget is None and not self._entries[planner.name].searching(planner.budgets):
            return planner.fixed_levels(), ()
        self.before_long_work()
        with self.execution.console.timed("search"):
            if budget is not None:
                return self.searcher.at_share(planner, budget, rollouts, quick)
            return self.searcher.at_budget(planner, partial(self._carried_out, planner))

    def _carried_out(self, planner: Planner, levels: Levels, section: str) -> Compressed:
        if isinstance(planner, BaseLearner):
            return planner.apply(levels)
        return self._through(planner.stages(levels), 0, section, quick=True).compressed

    def run(self) -> Compression:
        return self.fit(self.prepare(*self.plan(self.first), self.steps))

    def prepare(
        self,
        levels: Levels,
        trials: Sequence[Trial],
        steps: int,
        section: str = "",
        quick: bool = False,
    ) -> Compression:
        """Carry out the first planner's levels and any later stages, in a checkpoint section.

        A `quick` result has only the closed-form refit.
        """
        first, method = self.first, self._settings.search
        stages: dict[str, Levels | None] = {**first.stages(levels)}
        stages |= {name: given for name, given in self._given.items() if name != first.name}
        delegated = first.name not in stages
        compression = self._through(stages, steps, section or ("try0" if delegated else ""), quick)
        entry = describe_stage(first, first.within_rules(levels), method, trials)
        if delegated:  # The stages that follow list the units.
            compression.stages.insert(0, entry | {"units": [], "tries": []})
        else:
            compression.stages[0] |= entry
        return compression

    def _through(
        self, given: Mapping[str, Levels | None], steps: int, section: str, quick: bool
    ) -> Compression:
        console, stages, entries = self.execution.console, list[Stage](), list[StageReport]()
        name = next(iter(given))
        learner = self.first.first_learner(name) or self._learner(name, self.job, name)
        compressed: Compressed | None = None
        earlier: RecoveryReport = {"steps": 0}

        def prepared(steps: int, section: str) -> Compression:
            assert compressed is not None
            execution, plan = learner.execution.section(section), Plan(tuple(stages))
            model = self._prepared(learner, compressed, stages[-1].levels, steps)
            return Compression(model, compressed, learner.source, execution, plan, entries, earlier)

        for index, (name, levels) in enumerate(given.items()):
            entry, part = find_learner(name), f"{section}stage{index}"
            if compressed is not None:
                if entry.place == LAST and not self.own_loop:
                    tuned = self.fit(prepared(early := int(_BEFORE_ROUNDING * steps), part), 0.5)
                    compressed, earlier, steps = tuned.compressed, tuned.recovery, steps - early
                learner = self._learner(name, self.job.with_net(compressed.net), part)
            levels, trials = self.plan(learner) if levels is None else (levels, ())
            levels = learner.within_rules(
                learner.expanded(levels) if self._given.get(name) else levels
            )
            learner.check(levels if self._given.get(name) else {})
            if self._given.get(name) is not None:
                _note_unnamed(learner, levels, is_last=index == len(given) - 1)
            with console.timed("apply"):
                applied = self.searcher.take_refitted(learner, levels) or learner.apply(levels)
                compressed = _on_top_of(compressed, applied)
            check_finite(name, self.job.net, compressed.net, _LOOK_AT_THE_DATA)
            asked = self._settings.block_steps or block_fitting.pays(self.job, compressed)
            if self._block_steps and asked and not quick:
                compressed = self._with_blocks_fitted(learner, compressed)
            options = {option: getattr(self._settings, option) for option in entry.options}
            stages.append(Stage(name, {k: x for k, x in options.items() if x is not None}, levels))
            described = describe_stage(learner, levels, self._settings.search, trials)
            entries.append(cast(StageReport, {**described, **compressed.figures}))
        return prepared(steps if entry.fine_tunes or self._recovery.finetune_steps else 0, section)

    def _with_blocks_fitted(self, learner: BaseLearner, refitted: Compressed) -> Compressed:
        job, execution = learner.source, learner.execution
        with execution.console.timed(block_fitting.LABEL):
            if execution.devices.share(is_near(job, refitted.net)):
                return refitted
            self.before_long_work()
            # The file can do more for the ranges that cost much than so short a fit can.
            start = learner.start_of_training(
                replace(refitted, integers_demanded=False, unrounded={})
            )
            fitted, blocks = block_fitting.fit_blocks(job, start, self._block_steps, execution)
            unfitted = replace(refitted, activations=start.activations)
            before, after = execution.devices.share([damage(job, x) for x in (unfitted, fitted)])
        if not after < before:
            execution.console.say("Fitting the blocks did no better on the validation samples.")
            return refitted
        execution.console.say(
            f"Fitting {len(blocks)} block(s) took the divergence from {before:.3g} to {after:.3g}."
        )
        figures: LearnerFigures = {**refitted.figures, "blocks": blocks}
        return replace(fitted, figures=figures, integers_demanded=refitted.integers_demanded)

    def _learner(self, name: str, job: Job, section: str) -> BaseLearner:
        learner = self._planner(name, job, self._budgets(name), self.execution.section(section))
        assert isinstance(learner, BaseLearner)
        return learner

    def _prepared(
        self, learner: BaseLearner, refitted: Compressed, levels: Levels, steps: int
    ) -> PreparedModel:
        with self.execution.console.timed("recover"):
            if not (self.own_loop or (steps and self._is_worth_training(learner.source, refitted))):
                return PreparedModel.of(refitted)
            return learner.for_training(refitted, levels, steps)

    def _is_worth_training(self, job: Job, refitted: Compressed) -> bool:
        execution, unasked = self.execution, self._recovery.finetune_steps is None
        if not refitted.net.model.trainable_weights:
            return False
        # Getting ready takes about as long as applying the plan did.
        if execution.must_stop(1.5 * execution.console.seconds.get("apply", 0.0)):
            execution.clock.shorten(LABEL)
            return False
        if unasked and execution.devices.share(is_unharmed(job, refitted)):
            execution.console.say(
                "The model lost too little to fine-tune. --finetune_steps insists."
            )
            return False
        return True

    def fit(self, compression: Compression, time_share: float = 0.95) -> Compression:
        """Train the prepared model for the steps of its schedule, if it has any."""
        prepared = compression.prepared
        refitted = compression.compressed
        earlier = compression.recovery
        if self.own_loop or not prepared.steps.numpy():
            return compression
        self.before_long_work()
        given = (self._recovery, compression.execution, earlier.get("divergence_after", 0.0))
        with self.execution.console.timed("recover"):
            report = recover(compression.job, refitted, prepared, *given, time_share)
        prepared = prepared if report["kept"] else PreparedModel.of(refitted)
        best = prepared.compressed(refitted.net)
        best = replace(best, hints=refitted.hints, rate_factor=refitted.rate_factor)
        return replace(
            compression, prepared=prepared, compressed=best, recovery=joined(earlier, report)
        )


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


def check_finite(name: str, original: Net, net: Net, advice: str) -> None:
    for path, weight in net.weights.items():
        # An original may hold infinities on purpose, such as those of a mask.
        if not _is_finite(weight) and (
            path not in original.weights or _is_finite(original.weights[path])
        ):
            raise KerfError(
                f"{name} gave {path!r} values that are not finite, so there is no result. {advice}"
            )


def _is_finite(weight: Any) -> bool:
    return "float" not in weight.dtype or bool(np.isfinite(weight.numpy()).all())


def _on_top_of(earlier: Compressed | None, later: Compressed) -> Compressed:
    """Only the earlier stage knows which of the original's channels are left."""
    if earlier is None or not later.hints:
        return later
    factor = (earlier.rate_factor + later.rate_factor) / 2
    return replace(later, hints=earlier.hints, rate_factor=factor)
