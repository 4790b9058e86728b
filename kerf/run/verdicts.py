"""Holds the result and its files to what the run promised, and warns where they fall short."""

from typing import Any

from kerf.evaluation.drop import lost
from kerf.evaluation.subject import Job
from kerf.evaluation.task import DEVIATION
from kerf.learners.registry import find_learner

_METRIC_GAP = 0.003
"""0.3 points of a score that runs from 0 to 1."""
_ERROR_GAP = 0.03
"""For a metric in the data's own units: this share of its value."""
_SLOWER = 1.1
"""Timings differ by up to this factor from run to run."""


def judge_model(job: Job, report: dict[str, Any]) -> None:
    """Where no file is written, the model in memory stands for it."""
    _judge_drop(job, report, "The model", report["after"]["metric"])


def judge_files(job: Job, report: dict[str, Any], timings_are_local: bool) -> None:
    report["unmet"] = {}
    for name, file in report["files"].items():
        if "skipped" in file:
            continue
        _judge_metric(job, report["after"], file)
        slower = file.get("latency_ms", 0) / file.get("latency_ms_at_8_bits", 1e300)
        if slower > _SLOWER:
            job.console.warn(
                f"{file['path']}: on this machine its 4-bit kernels take {slower:.1f} times as "
                "long as the same ones stored at 8 bits. They save space, not time."
            )
        if name == job.settings.deploy:
            _judge_budgets(job, report, file, timings_are_local)


def _judge_budgets(job: Job, report: dict[str, Any], file: dict[str, Any], timed: bool) -> None:
    path, settings = file["path"], job.settings
    if budget := settings.max_bytes:
        size = file["bytes"]
        fault = f"{path} has {size:,} bytes, which is {size - budget:,} over --max_bytes."
        _record(job, report, "max_bytes", size, fault if size > budget else None)
    if timed and (most := settings.keep_latency):
        share = file["latency_ms"] / file["latency_ms_before"]
        fault = f"{path} takes {share:.2f} of the original's time, and --keep_latency is {most:g}."
        _record(job, report, "keep_latency", share, fault if share > _SLOWER * most else None)
    _judge_drop(job, report, path, file["metric"])


def _judge_drop(job: Job, report: dict[str, Any], what: str, metric: float) -> None:
    if (most := job.settings.max_drop) is None:
        return
    drop = lost(job.task, report["before"]["metric"], metric)
    fault = (
        f"{what} loses {drop:.3g} of {job.task.metric} on {len(job.data.test):,} test samples, and "
        f"--max_drop is {most:g}."
    )
    _record(job, report, "max_drop", drop, None if drop <= most + 1e-9 else fault)


def _record(job: Job, report: dict[str, Any], name: str, reached: float, fault: str | None) -> None:
    budget, stages = getattr(job.settings, name), report["stages"]
    owners = (stage for stage in stages if name in find_learner(stage["learner"]).budgets)
    next(owners, stages[-1]).setdefault("budgets", {})[name] = {
        "budget": budget,
        "reached": reached,
        "gap": budget - reached,
        "estimate": False,
    }
    if fault:
        report["unmet"][name] = fault
        job.console.warn(fault)


def _judge_metric(job: Job, after: dict[str, Any], file: dict[str, Any]) -> None:
    rounded = file["activation_bits"] == 8
    expected = after["metric_with_8_bit_activations"] if rounded else after["metric"]
    is_share = job.task.higher_is_better or job.task.metric == DEVIATION
    allowed = _METRIC_GAP if is_share else _ERROR_GAP * abs(expected)
    if not abs(file["metric"] - expected) <= allowed + 1e-7:
        fix = " --activation_bits 32 keeps its activations float." if rounded else ""
        job.console.warn(
            f"{file['path']} DOES NOT MATCH what was measured before export: its "
            f"{job.task.metric} is {file['metric']:.4f}, not {expected:.4f}, on "
            f"{len(job.data.test):,} test samples.{fix}"
        )
