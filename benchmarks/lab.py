"""Some measurements apply many plans to one model, and so share a process."""

import dataclasses
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kerf.cli import configure_process
from kerf.config.checks import UserObjects, resolve
from kerf.config.settings import Settings
from kerf.rl_agents.rl_helper import RLHelper
from kerf.targets.packed import Packed
from kerf.utils.console import Console

if TYPE_CHECKING:
    from kerf.recovery.compressed import Compressed
    from kerf.rl_agents.problem import Problem


class Lab:
    """This holds one learner on one model, as the pipeline would have made it."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        configure_process(verbose=False)
        from kerf.stages.chain import Chain
        from kerf.stages.inputs import deployment_for, load_inputs

        console, given = Console(quiet=True), UserObjects()
        settings = resolve(Settings.from_keywords(flags), console, given)[0]
        self.settings, self.job, execution = load_inputs(given, settings, console)
        deployment = deployment_for(self.settings, self.job, execution)
        self._chain = Chain(self.settings, None, self.job, deployment, execution)
        self.planner = self._chain.first

    def problem(self, **changes: Any) -> "Problem":
        """Make a fresh problem, with any settings changed. It shares no solves."""
        from kerf.rl_agents.problem import Problem
        from kerf.stages.search import affordable_passes, default_rollouts, search_options

        planner, settings = self.planner, dataclasses.replace(self.settings, **changes)
        options = search_options(settings)
        planner.scorer.store.clear()
        rollouts = settings.rollouts or default_rollouts(self.job, options)
        if hasattr(planner.options, "rollouts"):  # Its score depends on their usual number.
            usual = default_rollouts(self.job, options)
            planner.options = dataclasses.replace(
                planner.options,
                rollouts=usual,
                search=settings.search,
                ddpg_state=settings.ddpg_state,
            )
        parts = (
            RLHelper(planner.space),
            planner.divergence,
            cache(planner.errors),
            planner.rankings,
        )
        problem = Problem(*parts, rollouts, options, planner.execution.console)
        problem.affordable = affordable_passes(self.job) if options.starts_trained else 0
        return problem

    def refitted(self, levels: Mapping[str, float]) -> "Compressed":
        return self._chain.prepare(levels, (), 0).compressed

    def refitted_divergence(self, levels: Mapping[str, float]) -> float:
        """Return it on validation samples, four times as many as a search scores."""
        from kerf.evaluation.divergence import Comparison

        job, compressed = self.job, self.refitted(levels)
        samples = job.data.validation.draw(4 * len(job.score_samples), 0, "refitted")
        return Comparison(job, compressed.net, samples, compressed.hooks())()

    def exported_accuracy(self, levels: Mapping[str, float]) -> float:
        """Return it in percent, on the test split, from model.kerf."""
        target, compressed = Packed(), self.refitted(levels)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / target.filename
            target.exporter.write(compressed.net, path, compressed.quantized(self.job))
            predict = target.exporter.load(compressed.net, path)
        return 100 * self.job.evaluate(predict, self.job.data.test)
