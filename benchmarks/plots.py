"""One figure shows the score against roll-outs, and accuracy against budget and minutes."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import automatic, searches, sparsity
from benchmarks.harness import Bench


def draw(bench: Bench, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.8), layout="constrained")
    for panel, axes in zip((_scores, _budgets, _minutes), figure.subplots(1, 3), strict=True):
        panel(bench, axes)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def _scores(bench: Bench, axes: Any) -> None:
    runs = [run for each in searches.records(bench).values() for run in each]
    places = np.arange(6, 31 if bench.quick else 201)
    for name in ("random", "tpe", "ddpg") if runs else ():
        curves = [np.interp(places, run[name]["spent"], run[name]["best"]) for run in runs]
        starts = [min(run[n]["best"][-1] for n in ("uniform", "global")) for run in runs]
        axes.plot(places, np.mean(np.divide(curves, np.array(starts)[:, None]), axis=0), label=name)
    axes.set(
        title="Mean of the settings", xlabel="roll-outs", ylabel="best score, over that of global"
    )


def _budgets(bench: Bench, axes: Any) -> None:
    if swept := automatic.sweep_runs(bench)[1]:
        points = np.array([(p["bytes"] / 1000, 100 * p["metric"]) for p in swept["sweep"]])
        axes.plot(*points.T, "o-", label="--sweep")
        axes.axhline(100 * swept["before"]["metric"], color="grey", ls="--", label="original")
    axes.set(title="Sparse ResNet-8, no fine-tuning", xlabel="model.tflite, KB", ylabel="accuracy")


def _minutes(bench: Bench, axes: Any) -> None:
    def minutes(runs: list[Any]) -> float:
        return statistics.mean(run["wall_seconds"] for run in runs) / 60

    for colour, share in zip(("C0", "C1"), sparsity.shares(bench), strict=False):
        rungs = [*sparsity.race(bench, share).values(), sparsity.tuned(bench, share)]
        points = [
            (minutes(r), statistics.mean(map(sparsity.keras_accuracy, r))) for r in rungs if r
        ]
        if points:
            axes.plot(*zip(*points, strict=True), "o-", color=colour, label=f"Kerf, {share:.0%}")
        if peer := sparsity.tfmot(bench, share)[1]:
            test = 100 * statistics.mean(run["test"] for run in peer)
            axes.plot(minutes(peer), test, "s", color=colour, label=f"tfmot, {share:.0%}")
    axes.set(title="Sparse ResNet-8", xlabel="minutes", ylabel="accuracy", xlim=(0, None))
