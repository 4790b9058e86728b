"""The result and its files are held to what the run promised, with a warning where they fail."""

from kerf.core.budgets import Budgets, budget_report
from kerf.core.report import FileReport, Report
from kerf.evaluation.metric import DEVIATION, Metric
from kerf.learners.registry import find_learner
from kerf.utils.console import Console

_METRIC_GAP = 0.003
"""A file may differ from its model by 0.3 points of a score, as runtimes round differently."""
_ERROR_GAP = 0.03
"""A metric in the data's own units may differ by this share of its value."""
_SLOWER = 1.1
"""Timings differ by up to this factor from run to run."""


class Verdicts:
    def __init__(self, report: Report, budgets: Budgets, console: Console) -> None:
        self._report, self._budgets, self._console = report, budgets, console
        self._metric = Metric(**report["metric"])
        self._on_samples = f"on {report['samples']['test']:,} test samples"

    def judge_model(self) -> None:
        """Where no file is written, the model in memory stands for it."""
        self._judge_drop("The model", self._report["after"]["metric"])

    def judge_files(self, deployed: str | None, timings_are_local: bool) -> None:
        self._report["unmet"] = {}
        for name, file in self._report["files"].items():
            if "skipped" in file:
                continue
            self._judge_metric(file)
            slower = file.get("latency_ms", 0) / file.get("latency_ms_at_8_bits", 1e300)
            if slower > _SLOWER:
                self._console.warn(
                    f"{file['path']}: on this machine its 4-bit kernels take {slower:.1f} times as "
                    "long as the same ones stored at 8 bits. They save space, not time."
                )
            if name == deployed:
                self._judge_budgets(file, timings_are_local)

    def _judge_budgets(self, file: FileReport, timed: bool) -> None:
        path, size = file["path"], file["bytes"]
        if budget := self._budgets.max_bytes:
            fault = f"{path} has {size:,} bytes, which is {size - budget:,} over --max_bytes."
            self._record("max_bytes", size, size <= budget, fault)
        if timed and (most := self._budgets.keep_latency):
            share = file["latency_ms"] / file["latency_ms_before"]
            fault = (
                f"{path} takes {share:.2f} of the original's time, and --keep_latency is {most:g}."
            )
            self._record("keep_latency", share, share <= _SLOWER * most, fault)
        self._judge_drop(path, file["metric"])

    def _judge_drop(self, what: str, value: float) -> None:
        if (most := self._budgets.max_drop) is not None:
            drop = self._metric.drop(self._report["before"]["metric"], value)
            fault = f"{what} loses {drop:.3g} of {self._metric.name} {self._on_samples}"
            self._record(
                "max_drop", drop, drop <= most + 1e-9, f"{fault}, and --max_drop is {most:g}."
            )

    def _record(self, name: str, reached: float, met: bool, fault: str) -> None:
        stages = self._report["stages"]
        owners = (stage for stage in stages if name in find_learner(stage["learner"]).budgets)
        figures = budget_report(getattr(self._budgets, name), reached)
        next(owners, stages[-1]).setdefault("budgets", {})[name] = figures
        if not met:
            self._report["unmet"][name] = fault
            self._console.warn(fault)

    def _judge_metric(self, file: FileReport) -> None:
        after, rounded = self._report["after"], file["activation_bits"] == 8
        expected = after["metric_with_8_bit_activations"] if rounded else after["metric"]
        is_share = self._metric.higher_is_better or self._metric == DEVIATION
        allowed = _METRIC_GAP if is_share else _ERROR_GAP * abs(expected)
        if not abs(file["metric"] - expected) <= allowed + 1e-7:
            fix = " --activation_bits 32 keeps its activations float." if rounded else ""
            self._console.warn(
                f"{file['path']} DOES NOT MATCH what was measured before export: its "
                f"{self._metric.name} is {file['metric']:.4f}, not {expected:.4f}, "
                f"{self._on_samples}.{fix}"
            )
