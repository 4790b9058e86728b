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

    def __init__(self, flags: Mapping[str, Any], model: Any = None) -> None:
        configure_process(verbose=False)
        from kerf.learners.base import Learner
        from kerf.stages.chain import Chain
        from kerf.stages.inputs import deployment_for, load_inputs

        console, given = Console(quiet=True), UserObjects(model)
        settings = resolve(Settings(**flags), console, given)[0]
        self.settings, self.subject, execution = load_inputs(given, settings, console)
        deployment = deployment_for(self.settings, self.subject, execution)
        self._chain = Chain(self.settings, None, self.subject, deployment, execution)
        assert isinstance(self._chain.first, Learner)
        self.learner = self._chain.first
        self._errors = cache(self.learner.errors)

    def problem(self, **changes: Any) -> "Problem":
        """Make a fresh problem, with any settings changed. Only the units' errors are shared."""
        from kerf.rl_agents.problem import Problem
        from kerf.stages.search import search_options

        learner, settings = self.learner, dataclasses.replace(self.settings, **changes)
        parts = (RLHelper(learner.space), learner.divergence, self._errors, learner.rankings)
        rollouts = settings.rollouts or self._chain.rollouts(self.subject)
        return Problem(*parts, rollouts, search_options(settings), learner.execution.console)

    def fine_tune(self, compressed: "Compressed", steps: int) -> None:
        from kerf.recovery.fine_tuning import RecoveryOptions, recover

        options = self.settings.pick(RecoveryOptions)
        recover(self.learner.source, compressed, steps, options, self.learner.execution)

    def exported_accuracy(self, compressed: "Compressed") -> float:
        """Return it in percent, on the test split, from model.kerf."""
        target = Packed()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / target.filename
            target.exporter.write(compressed.net, path, compressed.quantized(self.subject))
            predict = target.exporter.load(compressed.net, path)
        return 100 * self.subject.evaluate(predict, self.subject.data.test)
