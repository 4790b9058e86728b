"""The result and its files are held to what the run promised, with a warning where they fail."""

import math
from collections.abc import Mapping

import numpy as np

from kerf.core.budgets import Budgets, budget_report
from kerf.core.report import FileReport, Report
from kerf.evaluation.metric import DEVIATION, RARE_RECALL
from kerf.learners.registry import find_learner
from kerf.reports.metrics import metrics_of, values_of
from kerf.utils.console import Console

_METRIC_GAP = 0.003
"""A file may differ from its model by 0.3 points of a score, as runtimes round differently."""
_ERROR_GAP = 0.03
"""A metric in the data's own units may differ by this share of its value."""
_CLOSE_CALLS = 2
"""This many answers may turn on rounding alone, however few the samples are."""
_RARE_LOSS = 0.2
"""A rare class that loses this share of its recall gets a warning, as accuracy won't show it."""
_SLOWER = 1.1
"""Timings differ by up to this factor from run to run."""
_CYCLES_GAP = 1.01
"""An NPU's cycles follow the coded size of the weights, which fine-tuning moves a little."""


class Verdicts:
    def __init__(self, report: Report, budgets: Budgets, console: Console) -> None:
        self._report, self._budgets, self._console = report, budgets, console
        self._metrics = metrics_of(report)
        self._on_samples = f"on {report['samples']['test']:,} test samples"

    def judge_model(self) -> None:
        """Where no file is written, the model in memory stands for it."""
        self._judge_rare_classes()
        self._judge_drop("The model", self._report["after"]["metrics"])

    def judge_files(self, deployed: str | None, timings_are_local: bool) -> None:
        self._report["unmet"] = {}
        self._judge_rare_classes()
        for name, file in self._report["files"].items():
            if "skipped" in file:
                continue
            self._judge_metrics(file)
            slower = file.get("latency_ms", 0) / file.get("latency_ms_at_8_bits", 1e300)
            if slower > _SLOWER:
                self._console.warn(
                    f"{file['path']}: on this machine its 4-bit kernels take {slower:.1f} times as "
                    "long as the same ones stored at 8 bits. They save space, not time."
                )
            if name == deployed:
                self._judge_budgets(file, timings_are_local)

    def _judge_budgets(self, file: FileReport, timed: bool) -> None:
        path, size = file["path"], file.get("flash_bytes", file["bytes"])
        if budget := self._budgets.max_bytes:
            has = (
                f"takes {size:,} bytes of flash" if "flash_bytes" in file else f"has {size:,} bytes"
            )
            fault = f"{path} {has}, which is {size - budget:,} over --max_bytes."
            self._record("max_bytes", size, size <= budget, fault)
        if budget := self._budgets.max_ram:
            ram = file["ram_bytes"]
            fault = f"{path} needs {ram:,} bytes of RAM, which is {ram - budget:,} over --max_ram."
            self._record("max_ram", ram, ram <= budget, fault)
        if timed and (most := self._budgets.keep_latency):
            if "cycles" in file:
                share, noise = file["cycles"] / file["cycles_before"], _CYCLES_GAP
            else:
                share, noise = file["latency_ms"] / file["latency_ms_before"], _SLOWER
            fault = (
                f"{path} takes {share:.2f} of the original's time, and --keep_latency is {most:g}."
            )
            self._record("keep_latency", share, share <= noise * most, fault)
        self._judge_drop(path, values_of(self._report, file))

    def _judge_drop(self, what: str, values: Mapping[str, float]) -> None:
        """Hold the main metric of each labelled output to the budget, and record the worst."""
        if (most := self._budgets.max_drop) is None:
            return
        relative, drops, faults = self._budgets.relative_drop, [], []
        for title, value in values.items():
            entry, metric = self._report["metrics"][title], self._metrics[title]
            if not entry["held"]:
                continue
            before = self._report["before"]["metrics"][title]
            unit = metric.unit(before, relative)
            drops.append(drop := float(metric.drop(before, value, relative)))
            error = abs(metric.drop(before, before + entry["standard_error_of_change"], relative))
            if not math.isfinite(before):
                faults.append(f"can't be judged, as the original's {title} is {before}")
            elif not drop <= most + 1e-9:
                faults.append(f"loses {drop:.3g}{unit} ± {error:.2g}{unit} of {title}")
        fault = f"{what} {' and '.join(faults)} {self._on_samples}, and --max_drop is {most:g}."
        self._record("max_drop", float(np.max(drops)), not faults, fault)

    def _judge_rare_classes(self) -> None:
        for title, metric in self._metrics.items():
            before, after = (self._report[side]["metrics"][title] for side in ("before", "after"))
            if metric.name.startswith(RARE_RECALL) and after < (1 - _RARE_LOSS) * before:
                self._console.warn(
                    f"The {title} falls from {before:.1%} to {after:.1%} {self._on_samples}. That "
                    "class is rare; --class_weight makes it count for more, and a --metric such "
                    "as f1_score makes --max_drop see it."
                )

    def _record(self, name: str, reached: float, met: bool, fault: str) -> None:
        stages = self._report["stages"]
        owners = (stage for stage in stages if name in find_learner(stage["learner"]).budgets)
        figures = budget_report(getattr(self._budgets, name), reached)
        next(owners, stages[-1]).setdefault("budgets", {})[name] = figures
        if not met:
            self._report["unmet"][name] = fault
            self._console.warn(fault)

    def _judge_metrics(self, file: FileReport) -> None:
        after, rounded = self._report["after"], file["activation_bits"] == 8
        # Dynamic activations are not imitated before export, as they should change nothing.
        wanted = (rounded and after.get("metrics_with_8_bit_activations")) or after["metrics"]
        for title, value in values_of(self._report, file).items():
            expected = wanted[title]
            if not self._report["metrics"][title]["held"] or not math.isfinite(expected):
                continue
            if not abs(value - expected) <= self._tolerance(title, expected) + 1e-7:
                fix = " A larger --activation_bits rounds its activations less." if rounded else ""
                self._console.warn(
                    f"{file['path']} DOES NOT MATCH what was measured before export: its "
                    f"{title} is {value:.4f}, not {expected:.4f}, {self._on_samples}.{fix}"
                )

    def _tolerance(self, title: str, expected: float) -> float:
        """Return the gap that rounding or the sampling error explains."""
        metric, error = self._metrics[title], self._report["metrics"][title]["standard_error"]
        if metric.higher_is_better:
            return max(_METRIC_GAP, _CLOSE_CALLS / self._report["samples"]["test"], error)
        return max(_METRIC_GAP if metric == DEVIATION else _ERROR_GAP * abs(expected), error)
