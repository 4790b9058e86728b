"""For the measurements that apply many plans to one model, and so share a process."""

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
from kerf.rl_agents.problem import Problem
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.console import Console
from kerf.utils.files import atomic

if TYPE_CHECKING:
    from kerf.learners.base import Compressed, SearchingLearner


class Ledger:
    """Results by name, written as they come, so that a process that is killed loses one."""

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


def learner_for(flags: Mapping[str, Any], model: Any = None) -> "SearchingLearner":
    configure_process(verbose=False)
    from kerf.costs import Costs
    from kerf.learners.registry import find_learner
    from kerf.stages.inputs import make_job

    console, given = Console(quiet=True), UserObjects(model)
    job = make_job(given, resolve(Settings(**flags), console, given)[0], console)
    return find_learner(str(job.settings.learner)).load()(job, Costs(job))


def problems(learner: "SearchingLearner") -> Callable[..., Problem]:
    """Makes fresh problems, with any settings changed. Only the units' own errors are shared."""
    job, errors = learner.job, cache(learner.errors)

    def make(**changes: Any) -> Problem:
        settings = dataclasses.replace(job.settings, **changes)
        parts = (RLHelper(learner.space), learner.divergence, errors, learner.rankings)
        return Problem(*parts, settings.rollouts or job.rollouts, settings, job.console)

    return make


def fine_tune(learner: "SearchingLearner", compressed: "Compressed", steps: int) -> None:
    from kerf.recovery.fine_tuning import recover

    recover(learner.source.changed(finetune_steps=steps), compressed)


def exported_accuracy(learner: "SearchingLearner", compressed: "Compressed") -> float:
    """In percent, on the test split, from model.kerf."""
    from kerf.targets.checking import EXPORTERS

    job, exporter = learner.job, EXPORTERS["packed"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / exporter.filename
        exporter.write(compressed.net, path, compressed.quantized(job))
        predict = exporter.load(compressed.net, path)
    return 100 * job.task.evaluate(predict, job.batches(job.data.test, ""), job.net.predict)
