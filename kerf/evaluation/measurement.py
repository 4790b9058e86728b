"""Metrics are measured in one streaming pass, which also gives their sampling errors."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from kerf.evaluation.meters import Answers
from kerf.evaluation.output_metrics import OutputMetric
from kerf.utils.arrays import Array

PARTS = 20
"""This many tell a standard error to within about a sixth."""

Measurement: TypeAlias = Array
"""Each result has a row: its value, then its value without each part of the samples in turn."""


def measure(
    metrics: Sequence[OutputMetric], batches: Iterable[Sequence[Answers]], part_size: int
) -> Measurement:
    """Each batch has answers for each metric. Only the meters' sums outlive it."""
    states = [metric.meter.start for metric in metrics]
    marks, seen = [states], 0
    for batch in batches:
        size = len(batch[0].output)
        cuts = [0, *range(-seen % part_size or part_size, size, part_size), size]
        for start, stop in pairwise(cuts):
            states = [
                metric.meter.update(state, answers.rows(slice(start, stop)))
                for metric, state, answers in zip(metrics, states, batch, strict=True)
            ]
            marks += [states] if (seen + stop) % part_size == 0 else []
        seen += size
    marks += [states] if seen % part_size else []
    rows = []
    for metric, history in zip(metrics, zip(*marks, strict=True), strict=True):
        parts = list(np.diff(history, axis=0)) if len(history) > 2 else []
        sums = [history[-1], *(history[-1] - part for part in parts)]
        rows.append(np.stack([metric.meter.results(each) for each in sums], axis=1))
    return np.concatenate(rows)


def by_output_metric(
    metrics: Sequence[OutputMetric], measurement: Measurement
) -> list[Measurement]:
    return np.split(measurement, np.cumsum([metric.meter.size for metric in metrics])[:-1])


def standard_error(row: Array, baseline: Array | float = 0.0) -> float:
    """Return the jackknife's error of a row of a measurement, less a row from the same samples."""
    with np.errstate(invalid="ignore"):
        others = (row - baseline)[1:]
    others = others[np.isfinite(others)]
    return float(others.std() * (len(others) - 1) ** 0.5) if len(others) else 0.0
