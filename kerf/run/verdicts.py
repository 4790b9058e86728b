"""The result and its files are held to what the run promised, and what fails is `unmet`."""

from collections.abc import Mapping, Sequence

import numpy as np

from kerf.core.budgets import Budgets, budget_report
from kerf.core.report import FileReport, Report
from kerf.evaluation.scores import Scores
from kerf.learners.registry import find_learner
from kerf.run.gate import Gate
from kerf.targets.registry import TARGETS
from kerf.utils.console import Console

_SLOWER = 1.1
"""Timings differ by up to this factor from run to run."""
_CYCLES_GAP = 1.01
"""An NPU's cycles follow the coded size of the weights, which fine-tuning moves a little."""


class Verdicts:
    def __init__(
        self,
        report: Report,
        budgets: Budgets,
        gate: Gate | None,
        original: Scores,
        console: Console,
    ) -> None:
        self._report, self._budgets, self._gate = report, budgets, gate
        self._original, self._console = original, console
        self._on_samples = f"on {report['samples']['test']:,} test samples"

    def judge_model(self, scores: Scores) -> None:
        """Where no file is written, the model in memory stands for it."""
        self._judge_drop({"The model": scores})

    def judge_files(
        self,
        scores: Mapping[str, Scores],
        deployed: Sequence[str],
        budgeted: str | None,
        timings_are_local: bool,
    ) -> None:
        """The gate holds the `deployed` files, or else all. Sizes and times are for `budgeted`."""
        files, self._report["unmet"] = self._report["files"], {}
        for name, file in files.items():
            if "mismatch" in file:
                path = TARGETS[name].filename
                self._fail(path, f"{path} is not written, as it doesn't match: {file['mismatch']}.")
            slower = file.get("latency_ms", 0) / file.get("latency_ms_at_8_bits", 1e300)
            if slower > _SLOWER:
                self._console.warn(
                    f"{file['path']}: on this machine its 4-bit kernels take {slower:.1f} times as "
                    "long as the same ones stored at 8 bits. They save space, not time."
                )
            if name == budgeted and name in scores:
                self._judge_budgets(file, timings_are_local)
        gated = [name for name in deployed if name in scores] or list(scores)
        gated.sort(key=lambda name: name != self._report["shipped"])
        if gated:
            self._judge_drop({files[name]["path"]: scores[name] for name in gated})

    def _judge_budgets(self, file: FileReport, timed: bool) -> None:
        path, size = file["path"], file.get("flash_bytes", file["bytes"])
        if budget := self._budgets.max_bytes:
            has = (
                f"takes {size:,} bytes of flash" if "flash_bytes" in file else f"has {size:,} bytes"
            )
            fault = f"{path} {has}, which is {size - budget:,} over --max_bytes."
            self._record("max_bytes", budget, size, size <= budget, fault)
        if budget := self._budgets.max_ram:
            ram = file["ram_bytes"]
            fault = f"{path} needs {ram:,} bytes of RAM, which is {ram - budget:,} over --max_ram."
            self._record("max_ram", budget, ram, ram <= budget, fault)
        if timed and (most := self._budgets.keep_latency):
            if "cycles" in file:
                share, noise = file["cycles"] / file["cycles_before"], _CYCLES_GAP
            else:
                share, noise = file["latency_ms"] / file["latency_ms_before"], _SLOWER
            fault = (
                f"{path} takes {share:.2f} of the original's time, and --keep_latency is {most:g}."
            )
            self._record("keep_latency", most, share, share <= noise * most, fault)

    def _judge_drop(self, scores: Mapping[str, Scores]) -> None:
        """Record the largest drop, and name the first of these that fails."""
        if self._gate is None:
            for fall in next(iter(scores.values())).falls_from(self._original):
                self._console.warn(
                    f"The {fall.title} falls from {fall.before:.1%} to {fall.after:.1%} "
                    f"{self._on_samples}. That class is rare; --class_weight makes it count for "
                    "more, and --max_drop makes such a fall fail the run."
                )
            return
        verdicts = {what: self._gate.judge(self._original, x) for what, x in scores.items()}
        failed = (f"{what} {' and '.join(x)}" for what, (_, x) in verdicts.items() if x)
        fault, worst = next(failed, ""), float(np.max([drop for drop, _ in verdicts.values()]))
        message = f"{fault} {self._on_samples}, and {self._gate.source}."
        self._record("max_drop", self._gate.most, worst, not fault, message)

    def _record(self, name: str, budget: float, reached: float, met: bool, fault: str) -> None:
        stages = self._report["stages"]
        owners = (stage for stage in stages if name in find_learner(stage["learner"]).budgets)
        next(owners, stages[-1]).setdefault("budgets", {})[name] = budget_report(budget, reached)
        if not met:
            self._fail(name, fault)

    def _fail(self, name: str, fault: str) -> None:
        self._report["unmet"][name] = fault
        self._console.warn(fault)
