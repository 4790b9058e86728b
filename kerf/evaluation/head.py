"""A head is one output of the model, with what its values and its labels mean."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kerf.evaluation.weighting import Weights
from kerf.utils.arrays import Array

_SURE_LOGIT = 30.0
"""A rare class's logit may be this far from the usual ones, and be no more than a sure answer."""


class Kind(Enum):
    PROBABILITIES = "class probabilities"
    LOGITS = "class logits"
    BINARY_PROBABILITIES = "yes-or-no probabilities"
    BINARY_LOGITS = "yes-or-no logits"
    VALUES = "values"

    @property
    def picks_class(self) -> bool:
        return self in (Kind.PROBABILITIES, Kind.LOGITS)


class Form(Enum):
    """This is how a batch holds an output's labels."""

    CLASSES = "a class number for each answer"
    DENSE = "an array of the output's shape"
    FREE = "an array that only the loss can read, such as a transcript"


@dataclass(frozen=True, eq=False)
class Labels:
    form: Form
    given_shape: tuple[int, ...]
    """This is their shape in the user's data, which the user's own functions expect."""
    are_classes: bool
    ignored: int | None = None
    class_weights: Array | None = None
    rare: tuple[int, float] | None = None
    """This is the rarest class and its share, if it is so rare that accuracy would hide it."""


class Usual(NamedTuple):
    """The teacher's outputs on a few samples lie from `low` to `high`."""

    low: float
    high: float
    reach: float
    """An answer further outside than this counts for no more than one at this distance."""

    @classmethod
    def of(cls, kind: Kind, output: Array) -> "Usual | None":
        if kind in (Kind.PROBABILITIES, Kind.BINARY_PROBABILITIES):
            return cls(0.0, 1.0, 1.0)
        lows, highs = output.min(axis=0), output.max(axis=0)
        reach = max(2 * float(np.max(highs - lows)), 0.0 if kind is Kind.VALUES else _SURE_LOGIT)
        return cls(float(lows.min()), float(highs.max()), reach) if reach > 0 else None

    def scales(self, teacher: Any) -> Any:
        """Return a factor for each answer: 1 for most, and 0 for one that overflowed."""
        teacher, axes = tf.cast(teacher, tf.float32), [-1] if len(teacher.shape) > 1 else []
        low, high, total = (
            reduce(teacher, axes, keepdims=True)
            for reduce in (tf.reduce_min, tf.reduce_max, tf.reduce_sum)
        )
        outside = tf.maximum(tf.maximum(high - self.high, self.low - low), self.reach)
        return tf.where(tf.math.is_nan(total), 0.0, self.reach / outside)


@dataclass(frozen=True, eq=False)
class Head:
    name: str
    kind: Kind
    shape: tuple[int, ...]
    spread: float = 1.0
    """This is the variance of the teacher's output, which makes errors in values comparable."""
    labels: Labels | None = None
    usual: Usual | None = None

    @property
    def picks_class(self) -> bool:
        return self.kind.picks_class

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def form(self) -> Form | None:
        return self.labels.form if self.labels else None

    def scores(self, output: Any) -> Any:
        """Return the output on an unbounded scale: logits, or values of unit variance."""
        output = tf.cast(output, tf.float32)
        if self.kind is Kind.PROBABILITIES:
            return tf.math.log(output + 1e-30)
        if self.kind is Kind.BINARY_PROBABILITIES:
            output = tf.clip_by_value(output, 0, 1)
            return tf.math.log(output + 1e-7) - tf.math.log(1 - output + 1e-7)
        return output / self.spread**0.5 if self.kind is Kind.VALUES else output

    def probabilities(self, output: Any) -> Any:
        squash = {Kind.LOGITS: tf.nn.softmax, Kind.BINARY_LOGITS: tf.sigmoid}.get(self.kind)
        return squash(output) if squash else output

    @property
    def is_vocabulary(self) -> bool:
        """Tell whether the classes are so many that nearly all of them are unlikely."""
        return self.picks_class and self.width > 2048

    def divergence(self, output: Any, teacher: Any, weights: Weights, temperature: float) -> Any:
        """Return T^2 KL(teacher || output) (Hinton et al., 2015), or the squared error.

        The teacher's answer to an extreme sample is scaled down, and ours with it, so that one
        sample can't decide.
        """
        ours, theirs = self.scores(output), self.scores(teacher)
        if self.usual is not None:
            scales = self.usual.scales(teacher)
            ours, theirs = (tf.math.multiply_no_nan(z, scales) for z in (ours, theirs))
        if self.kind is Kind.VALUES:
            return weights.mean(tf.square(ours - theirs))
        if not self.picks_class:
            ours, theirs = (tf.stack([z, tf.zeros_like(z)], axis=-1) for z in (ours, theirs))
        ours, theirs = (tf.nn.log_softmax(z / temperature) for z in (ours, theirs))
        return temperature**2 * weights.mean(tf.reduce_sum(tf.exp(theirs) * (theirs - ours), -1))

    def decide(self, output: Array) -> Array:
        if self.picks_class:
            return output.argmax(axis=-1)
        return output > (0.0 if self.kind is Kind.BINARY_LOGITS else 0.5)

    def weights(self, labels: Any = None, given: Any = None, mask: Any = None) -> Weights:
        """Return what each answer counts for, by its label, its sample weight and Keras's mask."""
        weights = Weights().within(mask).times(given)
        if labels is None or self.labels is None or self.labels.ignored is None:
            return weights
        if self.picks_class and self.form is Form.DENSE:
            labels = tf.argmax(labels, -1)
        return weights.within(tf.not_equal(labels, self.labels.ignored))

    def class_weights(self, labels: Any) -> Any:
        if self.labels is None or self.labels.class_weights is None:
            return None
        if not self.picks_class and self.width > 1:  # Keras takes such labels for one-hot.
            return tf.gather(self.labels.class_weights, tf.argmax(labels, -1))
        return tf.gather(self.labels.class_weights, self.classes(labels))

    def cleaned(self, labels: Any) -> Any:
        """Return the labels with 0 for the ignored one, which no function would accept."""
        ignored = self.labels.ignored if self.labels else None
        if ignored is None or (self.picks_class and self.form is Form.DENSE):
            return labels
        return tf.where(tf.equal(labels, ignored), tf.zeros_like(labels), labels)

    def classes(self, labels: Any) -> Any:
        """Return the labels as `decide` gives answers."""
        labels = self.cleaned(labels)
        if self.form is Form.CLASSES:
            return labels
        return tf.cast(tf.argmax(labels, -1) if self.picks_class else labels > 0.5, tf.int32)

    def dense(self, labels: Any) -> Any:
        labels = self.cleaned(labels)
        return tf.one_hot(labels, self.width) if self.form is Form.CLASSES else labels

    def as_given(self, labels: Any) -> Any:
        """Return the labels as Keras would hand them to the user's function."""
        assert self.labels is not None
        if self.form is Form.CLASSES and self.labels.given_shape == self.shape:
            return tf.one_hot(labels, self.width)
        if len(labels.shape) == len(self.labels.given_shape) + 1:  # A text may have any length.
            return tf.cast(labels, tf.float32)
        return tf.reshape(tf.cast(labels, tf.float32), (-1, *self.labels.given_shape))

    def as_output(self, labels: Array) -> Array:
        """Return an output that answers with these labels."""
        dense = np.asarray(self.dense(labels), np.float32)
        return 20 * dense - 10 if self.kind in (Kind.LOGITS, Kind.BINARY_LOGITS) else dense
