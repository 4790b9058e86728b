"""This runs some searches on one setting and seed, and applies each one's plan.

Usage: python -m benchmarks.search_runs FLAGS_AS_JSON SEARCH,... OUT_FOLDER

The flags may name a `case` of hub_cases.py with its `data`. A search that draws plans gets as long
as `ddpg` took, which must come first. All share the cheap plans, and each has its own finalists.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Record
from benchmarks.hub_cases import DATA, PRESETS
from kerf.cli import configure_process

_DRAWING = ("ddpg", "random", "tpe", "evolution")


def _chain(flags: Record, scratch: Path) -> Any:
    from kerf.config.checks import UserObjects, resolve
    from kerf.config.settings import Settings
    from kerf.stages.chain import Chain
    from kerf.stages.inputs import deployment_for, load_inputs, without_padding
    from kerf.utils.console import Console

    console, given = Console(quiet=True), UserObjects()
    if case := flags.pop("case", None):
        flags |= {"model": PRESETS[case], **DATA[case](Path(flags.pop("data")), scratch)}
        given = UserObjects(data=flags.pop("data"))
    settings = resolve(Settings.from_keywords(flags), console, given)[0]
    settings, job, execution = load_inputs(given, settings, console)
    job = without_padding(job)
    return Chain(settings, None, job, deployment_for(settings, job, execution), execution)


def _until(end: float) -> Iterator[None]:
    while time.perf_counter() < end:
        yield


def _searched(name: str, shared: Record, problem: Any) -> None:
    from benchmarks.evolution import evolution
    from kerf.rl_agents.baselines import starting_plans
    from kerf.rl_agents.searches import SEARCHES

    problem.experience.probes.clear()
    if name == "ddpg":
        starting_plans(problem)
        shared["start"] = deepcopy([problem.trials, problem.curves, problem.other_passes])
    elif name in _DRAWING:
        problem.trials, problem.curves, problem.other_passes = deepcopy(shared["start"])
        problem.attempts = partial(_until, time.perf_counter() + shared["seconds"])
    start = time.perf_counter()
    (SEARCHES | {"evolution": evolution})[name](problem)
    shared.setdefault("seconds", time.perf_counter() - start)


def _metric(chain: Any, levels: Record, scratch: Path) -> float:
    """Return it on the test split, from model.kerf."""
    from kerf.targets.packed import Packed

    job, target, compressed = chain.job, Packed(), chain.prepare(levels, (), 0).compressed
    target.exporter.write(compressed.net, scratch / target.filename, compressed.quantized(job))
    predict = target.exporter.load(compressed.net, scratch / target.filename)
    return float(job.evaluate(predict, job.data.test))


def main(flags: Record, searches: list[str], scratch: Path) -> Record:
    chain, shared, found, judged = _chain(flags, scratch), Record(), Record(), dict[str, float]()
    for name in searches:
        chain.searcher.method, start = partial(_searched, name, shared), time.perf_counter()
        levels, trials = chain.plan(chain.first)
        seconds = time.perf_counter() - start
        if (key := json.dumps(levels)) not in judged:
            judged[key] = _metric(chain, levels, scratch)
        finalists = [(x.source, x.divergence, x.refitted) for x in trials if x.refitted is not None]
        found[name] = {"metric": judged[key], "seconds": seconds, "plans": len(trials)}
        print(name, found[name], finalists, flush=True)
    return found


if __name__ == "__main__":
    configure_process(verbose=False)
    with tempfile.TemporaryDirectory() as folder:
        report = main(json.loads(sys.argv[1]), sys.argv[2].split(","), Path(folder))
    (Path(sys.argv[3]) / "report.json").write_text(json.dumps(report))
