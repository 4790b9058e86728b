"""Some measurements apply many plans to one model, and so share a process."""

import dataclasses
import json
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kerf.cli import configure_process
from kerf.config.checks import UserObjects, resolve
from kerf.config.settings import Settings
from kerf.rl_agents.rl_helper import RLHelper
from kerf.targets.packed import Packed
from kerf.utils.console import Console
from kerf.utils.files import atomic

if TYPE_CHECKING:
    from kerf.recovery.compressed import Compressed
    from kerf.rl_agents.problem import Problem


class Ledger:
    """This writes results by name as they come, so that a process that is killed loses one."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "progress.json"
        self._entries = json.loads(self._path.read_text("utf-8")) if self._path.is_file() else {}

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        if name not in self._entries:
            self._entries[name] = compute()
            with atomic(self._path) as draft:
                draft.write_text(json.dumps(self._entries), "utf-8")
        return self._entries[name]

    def finish(self, report: Mapping[str, Any]) -> None:
        self._path.with_name("report.json").write_text(json.dumps(report), "utf-8")


class Lab:
    """This holds one learner on one model, as the pipeline would have made it."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        configure_process(verbose=False)
        from kerf.stages.chain import Chain
        from kerf.stages.inputs import deployment_for, load_inputs

        console, given = Console(quiet=True), UserObjects()
        settings = resolve(Settings.from_keywords(flags), console, given)[0]
        self.settings, self.subject, execution = load_inputs(given, settings, console)
        deployment = deployment_for(self.settings, self.subject, execution)
        self._chain = Chain(self.settings, None, self.subject, deployment, execution)
        self.planner = self._chain.first
        self._errors = cache(self.planner.errors)

    def problem(self, **changes: Any) -> "Problem":
        """Make a fresh problem, with any settings changed. Only the units' errors are shared."""
        from kerf.rl_agents.problem import Problem
        from kerf.stages.search import default_rollouts, search_options

        planner, settings = self.planner, dataclasses.replace(self.settings, **changes)
        parts = (RLHelper(planner.space), planner.divergence, self._errors, planner.rankings)
        rollouts, options = (
            settings.rollouts or default_rollouts(self.subject),
            search_options(settings),
        )
        console = planner.execution.console
        return Problem(
            *parts, rollouts, options, console, affordable=default_rollouts(self.subject)
        )

    def refitted(self, levels: Mapping[str, float]) -> "Compressed":
        return self._chain.realise(levels, (), 0).compressed

    def refitted_divergence(self, levels: Mapping[str, float]) -> float:
        """Return it on validation samples, four times as many as a search scores."""
        from kerf.evaluation.divergence import Comparison

        subject, compressed = self.subject, self.refitted(levels)
        samples = subject.data.validation.draw(4 * len(subject.score_samples), 0, "refitted")
        return Comparison(subject, compressed.net, samples, compressed.hooks())()

    def exported_accuracy(self, compressed: "Compressed") -> float:
        """Return it in percent, on the test split, from model.kerf."""
        target = Packed()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / target.filename
            target.exporter.write(compressed.net, path, compressed.quantized(self.subject))
            predict = target.exporter.load(compressed.net, path)
        return 100 * self.subject.evaluate(predict, self.subject.data.test)
