"""A drop is how much of the metric a model has given up. It is judged without the test split."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from kerf.core.report import DropReport
from kerf.evaluation.metric import ACCURACY
from kerf.evaluation.subject import Subject
from kerf.evaluation.task import SCORING_TEMPERATURE
from kerf.nets.net import Net

_PARTS = 20


class Drop(NamedTuple):
    value: float
    margin: float
    """The margin is one standard error."""
    by_agreement: bool

    @property
    def bound(self) -> float:
        return self.value + self.margin if math.isfinite(self.value) else math.inf

    def figures(self) -> DropReport:
        return {"drop": self.value, "margin": self.margin, "by_agreement": self.by_agreement}

    def __str__(self) -> str:
        how = ", estimated from its agreement with the original" if self.by_agreement else ""
        return f"{self.value:.3g} ± {self.margin:.2g}{how}"


def judge_drop(subject: Subject, net: Net) -> Drop:
    net = net.with_model(net.model)  # `predict` keeps its first graph, which may lack a hook.
    learned = subject.data.validation.from_training and subject.task.metric == ACCURACY
    return (_by_agreement if learned else _by_metric)(subject, net)


def _by_metric(subject: Subject, net: Net) -> Drop:
    samples = subject.data.validation

    def drop_on(rows: slice) -> float:
        part = samples.select(rows)
        return subject.task.metric.drop(
            *(subject.evaluate(x.predict, part) for x in (subject.net, net))
        )

    count = int(np.clip(len(samples) // 8, 2, _PARTS))
    parts = [drop_on(slice(first, None, count)) for first in range(count)]
    margin = float(np.nan_to_num(np.nanstd(parts, ddof=1))) / count**0.5
    # That none of a few samples changed doesn't show that none would.
    least = 50 / len(samples) if subject.task.metric.higher_is_better else 0.0
    return Drop(drop_on(slice(None)), max(margin, least), False)


def _by_agreement(subject: Subject, net: Net) -> Drop:
    """Each changed answer counts for how much likelier the original holds its own to be.

    For a calibrated original that is the expected loss of accuracy. One that has learned these
    samples is too sure of them, so its probabilities are softened.
    """
    head, index, losses = subject.task.head, subject.task.judged, []
    for batch in subject.batches(subject.data.validation):
        theirs, ours = (each.predict(batch.inputs)[index] for each in (subject.net, net))
        scores = head.scores(theirs) / SCORING_TEMPERATURE
        if head.picks_class:
            chances = tf.nn.softmax(scores).numpy()
            chosen = np.take_along_axis(chances, head.decide(ours)[..., None], axis=-1)[..., 0]
            gaps = chances.max(axis=-1) - chosen
        else:
            gaps = np.abs(np.tanh(scores.numpy() / 2)) * (head.decide(ours) != head.decide(theirs))
        losses.append(100 * gaps.reshape(len(gaps), -1).mean(axis=1))
    each = np.concatenate(losses)
    return Drop(float(each.mean()), max(float(each.std()) / len(each) ** 0.5, 50 / len(each)), True)
