"""A task says what a model's outputs mean, and so how to compare, train and judge them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from kerf.evaluation.head import Head, Kind
from kerf.evaluation.losses import Loss
from kerf.evaluation.meters import Accuracy
from kerf.evaluation.metric import Metric
from kerf.evaluation.output_metrics import OutputMetric
from kerf.evaluation.weighting import Weights, mask_of
from kerf.utils.arrays import Array

Predict = Callable[[Sequence[Array]], list[Array]]
"""A model or a loaded file maps a batch of each input to a batch of each output."""

SCORING_TEMPERATURE = 2.0
"""It softens class distributions, so that a confident model still tells which classes are close."""


@dataclass(frozen=True)
class Task:
    heads: tuple[Head, ...]
    losses: Mapping[int, Loss]
    """Each output that has labels has one, in the order of a batch's labels."""
    output_metrics: tuple[OutputMetric, ...]
    """The first is the main one. Without labels it compares the model with its teacher."""
    notes: tuple[str, ...] = ()
    """These are warnings for the user."""
    evaluation: Any = None
    own_metrics: tuple[OutputMetric, ...] = ()
    """The user's `Evaluation` gives these, and the first is then the main one."""

    @property
    def metrics(self) -> tuple[OutputMetric, ...]:
        return (*self.own_metrics, *self.output_metrics)

    @property
    def labelled(self) -> bool:
        return bool(self.losses)

    @property
    def metric(self) -> Metric:
        return self.metrics[0].metric

    @property
    def by_accuracy(self) -> bool:
        return type(self.output_metrics[0].meter) is Accuracy

    @property
    def regresses(self) -> bool:
        return any(head.kind is Kind.VALUES for head in self.heads)

    @property
    def judged(self) -> int:
        """Return the output that the main metric is about."""
        return self.output_metrics[0].output

    @property
    def head(self) -> Head:
        return self.heads[self.judged]

    def by_output(self, arrays: Sequence[Any]) -> dict[int, Any]:
        """Return a batch's labels or sample weights by the number of their output."""
        return dict(zip(self.losses, arrays, strict=False))

    def weights(
        self, outputs: Sequence[Any], labels: Sequence[Any], sample_weights: Sequence[Any]
    ) -> list[Weights]:
        """Return what each answer counts for in training and in the search, for each output."""
        truths, given = self.by_output(labels), self.by_output(sample_weights)
        return [
            self.losses[index].weights(truths[index], given.get(index), mask)
            if index in truths
            else Weights().within(mask)
            for index, mask in enumerate(map(mask_of, outputs))
        ]

    def divergence(
        self,
        outputs: Sequence[Any],
        teacher: Sequence[Any],
        weights: Sequence[Weights],
        temperature: float | None = None,
    ) -> Any:
        """A score has no `temperature`. A softened vocabulary would go by unlikely tokens."""
        usual = (1.0 if head.is_vocabulary else SCORING_TEMPERATURE for head in self.heads)
        each = [
            head.divergence(ours, theirs, counts, temperature or own)
            for head, ours, theirs, counts, own in zip(
                self.heads, outputs, teacher, weights, usual, strict=True
            )
        ]
        return tf.add_n(each) / len(each)

    def label_loss(
        self, labels: Sequence[Any], outputs: Sequence[Any], weights: Sequence[Weights]
    ) -> Any:
        """Outputs count by the compiled `loss_weights`, or else equally, whatever their units."""
        total, unit = 0.0, 0.0
        for (index, loss), truth in zip(self.losses.items(), labels, strict=True):
            share = 1 / loss.unit if loss.share is None else loss.share
            total += share * loss(truth, outputs[index], weights[index])
            unit += share * loss.unit
        return total / (unit or 1.0)

    @property
    def loss_unit(self) -> float:
        """Return the size of Keras's loss where `label_loss` is 1. Penalties are in its units."""
        total = 0.0
        for loss in self.losses.values():
            weight = loss.mean_class_weight * loss.mean_sample_weight
            total += (1.0 if loss.share is None else loss.share) * weight * loss.unit
        return total or (self.head.spread if self.head.kind is Kind.VALUES else 1.0)
