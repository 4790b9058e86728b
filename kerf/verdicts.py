"""Holds the written files to what the run promised, and warns where they fall short."""

from typing import Any

from kerf.core.task import DEVIATION
from kerf.learners.job import Job

_METRIC_GAP = 0.003
"""0.3 points of a score that runs from 0 to 1."""
_ERROR_GAP = 0.03
"""For a metric in the data's own units: this share of its value."""
_SLOWER = 1.1


def judge_files(job: Job, report: dict[str, Any]) -> None:
    for name, file in report["files"].items():
        if "skipped" in file:
            continue
        _judge_metric(job, report["after"], file)
        if (
            slower := file.get("latency_ms", 0) / file.get("latency_ms_at_8_bits", 1e300)
        ) > _SLOWER:
            job.console.warn(
                f"{file['path']}: on this machine its 4-bit kernels take {slower:.1f} times as "
                "long as the same ones stored at 8 bits. They save space, not time."
            )
        if name == job.settings.deploy and (budget := job.settings.max_bytes):
            gap = budget - file["bytes"]
            report["stages"][0]["budgets"]["max_bytes"] = {
                "budget": budget,
                "reached": file["bytes"],
                "gap": gap,
                "estimate": False,
            }
            if gap < 0:
                job.console.warn(
                    f"{file['path']} IS OVER --max_bytes by {-gap:,} bytes. Ask for that much less."
                )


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
