"""A task says what a model's outputs mean, and so how to compare, train and judge them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerf.core.data import Batch
from kerf.evaluation.metric import ACCURACY, AGREEMENT, DEVIATION, Metric
from kerf.utils.arrays import Array

Predict = Callable[[Sequence[Array]], list[Array]]
"""A model or a loaded file maps a batch of each input to a batch of each output."""

SCORING_TEMPERATURE = 2.0
"""It softens class distributions, so that a confident model still tells which classes are close."""

_ENOUGH_FOR_A_MEAN = 16
"""In a smaller batch, the mean error holds too much of each sample's own to be taken out."""


class Kind(Enum):
    PROBABILITIES = "class probabilities"
    LOGITS = "class logits"
    BINARY_PROBABILITIES = "yes-or-no probabilities"
    BINARY_LOGITS = "yes-or-no logits"
    VALUES = "values"


@dataclass(frozen=True)
class Head:
    """A head is one output of the model."""

    kind: Kind
    spread: float
    """This is the variance of the teacher's output, which makes errors in values comparable."""
    loss: Any
    """This is a Keras loss on (labels, output), or None without labels."""

    @property
    def picks_class(self) -> bool:
        return self.kind in (Kind.PROBABILITIES, Kind.LOGITS)

    def scores(self, output: Any) -> Any:
        """Return the output on an unbounded scale: logits, or values of unit variance."""
        output = tf.cast(output, tf.float32)
        if self.kind is Kind.PROBABILITIES:
            return tf.math.log(output + 1e-30)
        if self.kind is Kind.BINARY_PROBABILITIES:
            return tf.math.log(output + 1e-7) - tf.math.log(1 - output + 1e-7)
        return output / self.spread**0.5 if self.kind is Kind.VALUES else output

    def divergence(self, output: Any, teacher: Any, temperature: float, centred: bool) -> Any:
        """Return T^2 KL(teacher || output) (Hinton et al., 2015), or the squared error.

        If `centred`, an error that the whole batch shares doesn't count.
        """
        ours, theirs = self.scores(output), self.scores(teacher)
        if centred:
            enough = tf.cast(tf.shape(ours)[0] >= _ENOUGH_FOR_A_MEAN, tf.float32)
            axes = range(max(len(ours.shape) - 1, 1))
            ours -= enough * tf.reduce_mean(ours - theirs, list(axes))
        if self.kind is Kind.VALUES:
            return tf.reduce_mean(tf.square(ours - theirs))
        if not self.picks_class:
            ours, theirs = (tf.stack([z, tf.zeros_like(z)], axis=-1) for z in (ours, theirs))
        ours, theirs = (tf.nn.log_softmax(z / temperature) for z in (ours, theirs))
        return temperature**2 * tf.reduce_mean(tf.reduce_sum(tf.exp(theirs) * (theirs - ours), -1))

    def decide(self, output: Array) -> Array:
        if self.picks_class:
            return output.argmax(axis=-1)
        return output > (0.5 if self.kind is Kind.BINARY_PROBABILITIES else 0.0)


@dataclass(frozen=True)
class Task:
    heads: tuple[Head, ...]
    metric: Metric
    """It judges one output. Without labels it compares the model with its teacher."""

    @property
    def labelled(self) -> bool:
        return self.head.loss is not None

    @property
    def judged(self) -> int:
        """Return the output that the metric is about: the first with labels, or the first."""
        return next((index for index, head in enumerate(self.heads) if head.loss), 0)

    @property
    def head(self) -> Head:
        return self.heads[self.judged]

    def divergence(
        self,
        outputs: Sequence[Any],
        teacher: Sequence[Any],
        temperature: float = SCORING_TEMPERATURE,
        centred: bool = False,
    ) -> Any:
        triples = zip(self.heads, outputs, teacher, strict=True)
        each = [head.divergence(a, b, temperature, centred) for head, a, b in triples]
        return tf.add_n(each) / len(each)

    def label_loss(self, labels: Sequence[Any], outputs: Sequence[Any]) -> Any:
        pairs = [pair for pair in zip(self.heads, outputs, strict=True) if pair[0].loss]
        losses = [
            head.loss(label, tf.cast(output, tf.float32))
            / (head.spread if head.kind is Kind.VALUES else 1.0)
            for (head, output), label in zip(pairs, labels, strict=True)
        ]
        return tf.add_n(losses) / len(losses)

    def evaluate(self, predict: Predict, batches: Any, original: Predict) -> float:
        """Return the metric over an iterable of batches."""
        head, index = self.head, self.judged
        own = self.metric in (ACCURACY, AGREEMENT, DEVIATION)
        meter, total, count = None, 0.0, 0
        batch: Batch
        for batch in batches:
            output = np.asarray(predict(batch.inputs)[index], dtype=np.float32)
            if not own:
                meter = meter or _keras_metric(self.metric.name, output.shape[-1])
                meter.update_state(*self._for_keras(batch.labels[0], output))
                continue
            if self.metric == ACCURACY:
                values = head.decide(output) == batch.labels[0]
            elif self.metric == AGREEMENT:
                values = head.decide(output) == head.decide(original(batch.inputs)[index])
            else:
                values = np.square(output - original(batch.inputs)[index]) / head.spread
            total, count = total + float(values.sum(dtype=float)), count + values.size
        return float(np.mean(meter.result())) if meter else total / count

    def _for_keras(self, labels: Array, output: Array) -> tuple[Any, Any]:
        """Return the labels and outputs in the form that Keras's metrics assume."""
        head = self.head
        if _is_iou(self.metric.name):
            return labels, head.decide(output).astype(np.int32)
        if head.picks_class and "sparse" not in self.metric.name.lower():
            labels = np.eye(output.shape[-1], dtype=np.float32)[labels]
        squash = {Kind.LOGITS: tf.nn.softmax, Kind.BINARY_LOGITS: tf.sigmoid}.get(head.kind)
        return labels, squash(output) if squash else output


def _is_iou(name: str) -> bool:
    return name.lower().replace("_", "") in ("iou", "miou", "meaniou")


def _keras_metric(name: str, width: int) -> Any:
    if _is_iou(name):
        return keras.metrics.MeanIoU(max(width, 2))
    metric = keras.metrics.get(name)
    if isinstance(metric, keras.metrics.Metric):
        return metric
    return keras.metrics.MeanMetricWrapper(metric)
