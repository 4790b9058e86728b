"""--sweep: the same search at a range of budgets, with each plan exported and measured."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kerf.core.errors import ExportError
from kerf.core.plan import Plan
from kerf.core.space import Space
from kerf.evaluation.subject import Job
from kerf.learners.registry import find_learner
from kerf.stages.chain import Chain, Compression
from kerf.targets.checking import EXPORTERS, write_checked
from kerf.targets.timing import time_alternately
from kerf.utils.files import size_on_disk

FOLDER = "sweep"
_REACH = 2.5
"""The budgets run from this many times the run's own to as small a part of it."""
_LEAST_ROLLOUTS = 12


def sweep(chain: Chain) -> tuple[list[dict[str, Any]], dict[str, Plan]]:
    """The points for the report, from large to small, and their plans by path."""
    job, settings = chain.job, chain.job.settings
    rollouts = max(job.rollouts // settings.sweep_points, min(_LEAST_ROLLOUTS, job.rollouts))
    points: list[dict[str, Any]] = []
    plans, runners, seen = {}, [], []
    with tempfile.TemporaryDirectory(prefix="kerf-") as scratch:
        for budget in _budgets(chain.first.space, job):
            if job.devices.share(job.clock.interrupted or job.clock.left() < 0):
                job.clock.shorten("sweep")
                break
            levels, _ = chain.search(chain.first, job.devices.share(budget), rollouts)
            if levels in seen:
                continue
            seen.append(levels)
            made = chain.realise(levels, 0, f"point{len(seen)}")
            try:
                with job.console.timed("export"):
                    figures, runner = _measured(job, made, Path(scratch) / str(len(seen)))
            except ExportError as error:
                job.console.warn(f"--sweep leaves out a point that can't be exported: {error}.")
                continue
            plans[path := f"{FOLDER}/plan-{len(points) + 1}.json"] = made.plan
            points.append({"plan": path, **figures})
            runners.append(runner)
        times = time_alternately(runners) if runners else []
    return [p | {"latency_ms": ms} for p, ms in zip(points, times, strict=True)], plans


def _budgets(space: Space, job: Job) -> list[float]:
    own = space.budget if space.budget < 1 else 1 / _REACH
    top = min(own * _REACH, 1.0 if job.settings.learner == "auto" else 0.9)
    bottom = max(min(own, top / _REACH) / _REACH, float(space.cost(space.harshest)))
    return np.geomspace(max(top, bottom), bottom, job.settings.sweep_points).tolist()


def _measured(
    job: Job, made: Compression, folder: Path
) -> tuple[dict[str, Any], Callable[[], object]]:
    """The metric and bytes of the --deploy file, and a file to time."""
    settings, net = job.settings, made.compressed.net
    by_bits = "average_bits" in find_learner(str(settings.learner)).budgets
    name = settings.deploy or ("packed" if by_bits else "litert")
    sized, timed = EXPORTERS[name], EXPORTERS[name if EXPORTERS[name].timed else "litert"]
    inputs = job.data.validation.take(slice(job.profile.batch_size(32))).inputs
    folder.mkdir()
    write = partial(write_checked, net=net, folder=folder, inputs=inputs)
    quantized = made.compressed.quantized(job)
    predict = write(sized, quantized=quantized)[0]
    if timed is not sized:
        write(timed, quantized=quantized)
    figures = {
        "file": sized.filename,
        "timed_file": timed.filename,
        "metric": job.task.evaluate(predict, job.batches(job.data.test, "sweep"), job.net.predict),
        "bytes": size_on_disk(folder / sized.filename),
    }
    given = (settings.latency_threads, job.latency_inputs)
    return figures, timed.runner(net, folder / timed.filename, *given)
