"""Each class has a recall of its own, since accuracy hides the loss of a rare one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kerf.evaluation.head import Form, Head
from kerf.evaluation.job import Job
from kerf.evaluation.measurement import Measurement, standard_error
from kerf.evaluation.meters import Answers, Meter
from kerf.evaluation.metric import RARE_RECALL, Metric
from kerf.evaluation.output_metrics import OutputMetric
from kerf.utils.arrays import Array

_MOST_CLASSES = 100
"""Among more, each has too few samples for its recall to say anything."""
_RARE = 0.2
"""A class is rare if it has less than this much of an even share of the labels."""
_FALL = 0.2
"""A rare class has fallen if it loses this share of its recall, and more than chance explains."""


class Recalls(Meter):
    """Its results are each class's recall, and then each class's number of labels."""

    def __init__(self, head: Head, names: list[str]) -> None:
        super().__init__(head)
        self.names, self.size, self.start = names, 2 * len(names), np.zeros(3 * len(names))

    def update(self, state: Array, answers: Answers) -> Array:
        ours, truth = self.head.decide(answers.output), self.head.classes(answers.labels)
        weights, truth = answers.each(ours).ravel(), np.ravel(truth).astype(int)
        parts = (weights * (ours.ravel() == truth), weights, weights > 0)
        return state + np.concatenate([np.bincount(truth, x, len(self.names)) for x in parts])

    def results(self, state: Array) -> Array:
        right, weight, count = np.split(state, 3)
        recalls = np.divide(right, weight, out=np.full(len(right), np.nan), where=count > 0)
        return np.concatenate([recalls, count])


class Fall(NamedTuple):
    title: str
    before: float
    after: float
    margin: float
    """The margin is one standard error of the change."""


def recall_output_metrics(job: Job) -> list[OutputMetric]:
    """Return one for each output whose labels are classes."""
    found = []
    for index in job.task.losses:
        head = job.task.heads[index]
        count = head.width if head.picks_class else 2
        has_classes = head.labels and head.labels.are_classes and head.form is not Form.FREE
        if has_classes and count <= _MOST_CLASSES:
            given = list(job.data.train.labels[head.name].classes or ())[:count]
            names = [*map(str, given), *map(str, range(len(given), count))]
            start = f"{head.name} " * (len(job.task.losses) > 1)
            metric = Metric(RARE_RECALL, True)
            found.append(
                OutputMetric(metric, Recalls(head, names), index, title=start + RARE_RECALL)
            )
    return found


def recalls(output_metric: OutputMetric, rows: Measurement) -> dict[str, float]:
    """Return the recall of each class that the samples hold, by name."""
    assert isinstance(output_metric.meter, Recalls)
    each = zip(output_metric.meter.names, *np.split(rows[:, 0], 2), strict=True)
    return {name: float(recall) for name, recall, count in each if count}


def falls(output_metric: OutputMetric, before: Measurement, after: Measurement) -> Iterator[Fall]:
    """Yield the rare classes that have lost a fifth of their recall, and two standard errors."""
    assert isinstance(output_metric.meter, Recalls)
    names, labels = output_metric.meter.names, output_metric.meter.head.labels
    counts = before[len(names) :, 0]
    rare = counts < _RARE * counts.mean()
    if labels and labels.rare:  # The samples may have been balanced, unlike the training ones.
        rare[labels.rare[0]] = True
    for number in np.flatnonzero(rare & (counts > 0)):
        old, new = before[number], after[number]
        margin = max(standard_error(new, old), 1 / counts[number])
        if old[0] - new[0] > max(_FALL * old[0], 2 * margin):
            yield Fall(
                f"{output_metric.title} {names[number]}", float(old[0]), float(new[0]), margin
            )
