"""A model or a loaded file gets all of its scores on the test split in one pass."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np

from kerf.core.report import MetricFigures
from kerf.evaluation.gauges import Gauge
from kerf.evaluation.head import Form, Kind
from kerf.evaluation.measurement import Measurement, by_gauge
from kerf.evaluation.meters import Agreement, Deviation
from kerf.evaluation.metric import AGREEMENT, DEVIATION
from kerf.evaluation.recall import Fall, falls, recall_gauges, recalls
from kerf.evaluation.subject import Subject
from kerf.evaluation.task import Predict
from kerf.nets.net import Net
from kerf.utils.arrays import Array
from kerf.utils.console import Console

_KEPT_BYTES = 64 << 20
"""This much of the original's answers is kept, and the rest is worked out for each comparison."""

Rows = list[tuple[Gauge, Array]]


@dataclass(frozen=True)
class Scores:
    """Each gauge comes with its part of a `Measurement`."""

    metrics: Rows
    likeness: Rows
    """Each output has its agreement with the original, or for values its deviation from it."""
    recalls: Rows

    def figures(self) -> MetricFigures:
        values = {gauge.title: float(row[0]) for gauge, row in self.metrics}
        likeness = {g.meter.head.name: {g.metric.name: float(row[0])} for g, row in self.likeness}
        return {"metric": float(self.metrics[0][1][0]), "metrics": values, "likeness": likeness}

    def recall(self) -> dict[str, dict[str, float]]:
        return {gauge.meter.head.name: recalls(gauge, rows) for gauge, rows in self.recalls}

    def deviation(self, output: int) -> float:
        """Return a value output's relative deviation from the original. Any other has NaN."""
        found = (row[0] for g, row in self.likeness if (g.output, g.metric) == (output, DEVIATION))
        return float(next(found, np.nan))

    def falls_from(self, before: "Scores") -> Iterator[Fall]:
        for (gauge, old), (_, new) in zip(before.recalls, self.recalls, strict=True):
            yield from falls(gauge, old, new)


class Examiner:
    """It scores everything on the same batches, so that any two results are paired."""

    def __init__(self, subject: Subject, console: Console) -> None:
        self._console = console
        parts = {each.name: getattr(subject.teacher, each.name) for each in fields(Net)}
        original = _Remembering(**parts, memory=_Memory(subject.teacher.predict))
        self._subject, self.original = replace(subject, teacher=original), original.predict
        # A profile puts hooks on the layers, which must not happen beside an export.
        _ = self._subject.profile
        self._groups = (subject.task.gauges, _likeness_gauges(subject), recall_gauges(subject))
        self._gauges = [gauge for group in self._groups for gauge in group]

    def measure(self, predict: Predict, label: str) -> Measurement:
        samples = self._subject.data.test
        return self._subject.measure(predict, samples, self._console, label, self._gauges)

    def scores(self, measurement: Measurement) -> Scores:
        parts = iter(by_gauge(self._gauges, measurement))
        metrics, likeness, classes = ([(g, next(parts)) for g in each] for each in self._groups)
        metrics, likeness = ([(g, rows[0]) for g, rows in each] for each in (metrics, likeness))
        return Scores(metrics, likeness, classes)


def _likeness_gauges(subject: Subject) -> list[Gauge]:
    found = []
    for index, (head, port) in enumerate(zip(subject.task.heads, subject.net.outputs, strict=True)):
        # The ignored places of a transcript are not places of the output.
        unaligned = head.form is Form.FREE and head.labels and head.labels.ignored is not None
        if "float" in port.dtype and not unaligned:
            values = head.kind is Kind.VALUES
            metric, meter = (DEVIATION, Deviation(head)) if values else (AGREEMENT, Agreement(head))
            found.append(Gauge(metric, meter, index, False, title=f"{head.name} {metric.name}"))
    return found


class _Memory:
    """It keeps the answers to the first batches, and those to the latest."""

    def __init__(self, predict: Predict) -> None:
        self._predict, self._room = predict, _KEPT_BYTES
        self._kept: dict[bytes, list[Array]] = {}
        self._latest: dict[bytes, list[Array]] = {}

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        key = _fingerprint(inputs)
        if known := self._kept.get(key) or self._latest.get(key):
            return known
        self._latest = {key: (outputs := self._predict(inputs))}
        self._room -= sum(np.asarray(output).nbytes for output in outputs)
        if self._room >= 0:
            self._kept[key] = outputs
        return outputs


def _fingerprint(inputs: Sequence[Array]) -> bytes:
    found = hashlib.sha256()
    for values in inputs:
        found.update(repr(values.tolist() if values.dtype == object else values.shape).encode())
        found.update(b"" if values.dtype == object else values.tobytes())
    return found.digest()


@dataclass(frozen=True, eq=False)
class _Remembering(Net):
    memory: _Memory = field(kw_only=True)

    def predict(self, inputs: Sequence[Array]) -> list[Array]:
        return self.memory(inputs)
