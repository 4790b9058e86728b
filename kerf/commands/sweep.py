"""--sweep repeats the search at a range of budgets, and exports and measures each plan."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from kerf.core.errors import ExportError
from kerf.core.plan import Plan
from kerf.core.report import SweepPoint
from kerf.learners.base import Planner
from kerf.recovery.compressed import Compressed
from kerf.stages.chain import Chain
from kerf.targets.checking import write_checked
from kerf.targets.timing import time_alternately
from kerf.utils.files import size_on_disk

FOLDER = "sweep"
_REACH = 2.5
"""The budgets run from this many times the run's own to as small a part of it."""
_LEAST_ROLLOUTS = 12
"""The cheap plans take about half of these, so fewer would leave the agent none."""


def sweep(chain: Chain, count: int) -> tuple[list[SweepPoint], dict[str, Plan]]:
    """Return the points for the report, from large to small, and their plans by path."""
    execution, whole = chain.execution, chain.searcher.rollouts(chain.first)
    rollouts = max(whole // count, min(_LEAST_ROLLOUTS, whole))
    points: list[SweepPoint] = []
    plans, runners, seen = {}, [], []
    with tempfile.TemporaryDirectory(prefix="kerf-") as scratch:
        for budget in execution.devices.share(_budgets(chain.first, count)):
            if execution.must_stop():
                execution.clock.shorten("sweep")
                break
            levels, trials = chain.plan(chain.first, budget, rollouts)
            if levels in seen:
                continue
            seen.append(levels)
            compression = chain.prepare(levels, trials, 0, f"point{len(seen)}", quick=True)
            try:
                with execution.console.timed("export"):
                    folder = Path(scratch) / str(len(seen))
                    point, runner = _measured(chain, compression.compressed, folder)
            except ExportError as error:
                execution.console.warn(
                    f"--sweep leaves out a point that can't be exported: {error}."
                )
                continue
            plans[path := f"{FOLDER}/plan-{len(points) + 1}.json"] = compression.plan
            points.append({"plan": path, **point})
            runners += [runner] if runner else []
        for point, ms in zip(points, time_alternately(runners) if runners else (), strict=False):
            point["latency_ms"] = ms
    return points, plans


def _budgets(planner: Planner, count: int) -> list[float]:
    space = planner.space
    own = space.budget if space.budget < 1 else 1 / _REACH
    top = min(own * _REACH, planner.loosest_budget)
    bottom = max(min(own, top / _REACH) / _REACH, float(space.cost(space.harshest)))
    return np.geomspace(max(top, bottom), bottom, count).tolist()


def _measured(
    chain: Chain, compressed: Compressed, folder: Path
) -> tuple[SweepPoint, Callable[[], object] | None]:
    """Return the metric and the bytes of the --deploy file, and a file to time if need be."""
    job, sized, timed = chain.job, chain.deployment.target, chain.deployment.timed_target
    inputs = job.data.validation.take(slice(job.profile.batch_size(32))).inputs
    (other := folder / "timed").mkdir(parents=True)
    quantized = chain.deployment.calibrated(sized, compressed.quantized(job))
    predict, _, notes = write_checked(sized, compressed.net, folder, inputs, quantized)
    if timed is not sized:
        write_checked(timed, compressed.net, other, inputs, quantized)
    point: SweepPoint = {
        "file": sized.filename,
        "timed_file": timed.filename,
        "metric": job.evaluate(predict, job.data.test, chain.execution.console, "sweep"),
        "bytes": notes.figures.get("flash_bytes") or size_on_disk(folder / sized.filename),
    }
    if timed.simulated:
        return point | {"latency_ms": notes.figures["estimated_ms"]}, None
    return point, chain.deployment.runner(
        timed, (folder if timed is sized else other) / timed.filename
    )
