"""A meter adds up one metric a batch at a time, in a state that is a vector of sums."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from kerf.evaluation.head import Form, Head, Kind
from kerf.evaluation.losses import Formula, stock_title
from kerf.evaluation.weighting import Weights, over
from kerf.utils.arrays import Array

KERAS_BATCH = 32
"""A function that pools a whole batch is given the batches that Keras's `evaluate` would give."""


class Answers(NamedTuple):
    output: Array
    labels: Any
    teacher: Any
    """This is the original's output, or only its chosen class, if a meter compares with it."""
    weights: Weights

    def rows(self, rows: slice) -> "Answers":
        labels, teacher = (None if x is None else x[rows] for x in (self.labels, self.teacher))
        return Answers(self.output[rows], labels, teacher, self.weights.rows(rows))

    def each(self, values: Array) -> Array:
        """Return a weight for each of these values."""
        weights = self.weights.combined
        return np.ones(values.shape) if weights is None else over(weights, values).numpy()


class Meter(ABC):
    compares = False
    pools = False
    size = 1
    """It has this many results."""

    def __init__(self, head: Head) -> None:
        self.head = head
        self.start: Array = np.zeros(2)

    @abstractmethod
    def update(self, state: Array, answers: Answers) -> Array: ...

    def result(self, state: Array) -> float:
        return float(state[0] / state[1]) if state[1] > 0 else np.nan

    def results(self, state: Array) -> Array:
        return np.array([self.result(state)])


class _Mean(Meter):
    @abstractmethod
    def values(self, answers: Answers) -> Array: ...

    def update(self, state: Array, answers: Answers) -> Array:
        weights = answers.each(values := self.values(answers))
        total = np.sum(values * weights, dtype=float, where=weights > 0)
        return state + np.array([total, weights.sum(dtype=float)])


class Accuracy(_Mean):
    def values(self, answers: Answers) -> Array:
        return self.head.decide(answers.output) == np.asarray(self.head.classes(answers.labels))


class RareRecall(Accuracy):
    def update(self, state: Array, answers: Answers) -> Array:
        assert self.head.labels is not None and self.head.labels.rare is not None
        members = np.asarray(self.head.classes(answers.labels)) == self.head.labels.rare[0]
        return super().update(state, answers._replace(weights=answers.weights.within(members)))


class Agreement(_Mean):
    compares = True

    def values(self, answers: Answers) -> Array:
        ours, theirs = self.head.decide(answers.output), answers.teacher
        return ours == (theirs if theirs.ndim < answers.output.ndim else self.head.decide(theirs))


class Deviation(_Mean):
    compares = True

    def values(self, answers: Answers) -> Array:
        return np.square(answers.output - answers.teacher, dtype=float) / self.head.spread


class Cosine(_Mean):
    compares = True

    def values(self, answers: Answers) -> Array:
        ours, theirs = answers.output.astype(float), answers.teacher.astype(float)
        lengths = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
        same = np.all(ours == theirs, axis=-1).astype(float)  # A zero vector has no direction.
        return np.divide(np.sum(ours * theirs, axis=-1), lengths, out=same, where=lengths != 0)


class Perplexity(_Mean):
    """This is the exponential of the cross-entropy's mean over all tokens that count."""

    def values(self, answers: Answers) -> Array:
        classes = np.asarray(self.head.classes(answers.labels))
        scores = answers.output
        scores = scores if self.head.kind is Kind.LOGITS else self.head.scores(scores).numpy()
        rows, totals = scores.reshape(-1, scores.shape[-1]), []
        count = max(min(rows.size // 200_000, len(rows)), 1)  # Each part fits in the cache.
        for part in np.array_split(rows, count):
            shifted = part - (peaks := part.max(axis=1, keepdims=True))
            totals.append(np.log(np.exp(shifted, shifted).sum(axis=1)) + peaks[:, 0])
        chosen = np.take_along_axis(scores, classes[..., None], -1)[..., 0]
        return np.concatenate(totals).reshape(classes.shape) - chosen

    def result(self, state: Array) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(super().result(state)))


class MeanIoU(Meter):
    """Two counts for each class stand in for a confusion matrix, which would be gigabytes."""

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self.start = np.zeros(2 * (head.width if head.picks_class else 2))

    def update(self, state: Array, answers: Answers) -> Array:
        ours = self.head.decide(answers.output)
        weights, truth = answers.each(ours), np.asarray(self.head.classes(answers.labels))
        pairs = ((ours, weights * (ours == truth)), (ours, weights), (truth, weights))
        both, answered, labelled = (
            np.bincount(classes.ravel(), each.ravel(), len(state) // 2) for classes, each in pairs
        )
        return state + np.concatenate([both, answered + labelled - both])

    def result(self, state: Array) -> float:
        both, either = np.split(state, 2)
        seen = either > 1e-9
        return float(np.mean(both[seen] / either[seen])) if seen.any() else np.nan


class EditDistance(Meter):
    """This is the edits from CTC's greedy decoding to the transcripts, over their length."""

    def update(self, state: Array, answers: Answers) -> Array:
        best = answers.output.argmax(axis=-1)
        best *= np.diff(best, prepend=0) != 0
        rows = (best, answers.labels.astype(best.dtype))
        sequences = [tf.ragged.boolean_mask(each, each != 0).to_sparse() for each in rows]
        edits = tf.edit_distance(*sequences, normalize=False).numpy()
        weights = answers._replace(weights=Weights(None, answers.weights.factors)).each(edits)
        return state + np.array([edits @ weights, np.count_nonzero(rows[1], axis=1) @ weights])


class FunctionMeter(Meter):
    def __init__(self, formula: Formula, sample: Answers, is_loss: bool = False) -> None:
        super().__init__(formula.head)
        self._formula, self._is_loss = formula, is_loss
        self.pools = not len(formula.values(sample.labels, sample.output, sample.weights).shape)

    def update(self, state: Array, answers: Answers) -> Array:
        step = KERAS_BATCH if self.pools else len(answers.output)
        for row in range(0, len(answers.output), step):
            output, labels, _, weights = answers.rows(slice(row, row + step))
            if self.head.form is Form.FREE:
                weights = Weights(None, weights.factors)
            total, weight, count = weights.sums(self._formula.values(labels, output, weights))
            sums = np.array([total, count if self._is_loss else weight], float)
            state = state + sums * (len(output) if self.pools else 1)
        return state


class KerasMeter(Meter):
    """It uses a `keras.Metric` statelessly, so that one object serves every model and thread."""

    def __init__(self, metric: Any, head: Head, sample: Answers, adapted: bool) -> None:
        """If `adapted`, the metric was given by name, and gets the outputs that it is meant for."""
        super().__init__(head)
        self._metric, self._adapted = metric, adapted
        metric.update_state(*self._arguments(sample))  # Some make their variables only now.
        metric.reset_state()
        if not metric.variables:
            raise ValueError("it keeps its state outside Keras variables")
        self.start = _vector(metric.variables)
        self._update = metric.stateless_update_state
        if getattr(metric, "multi_label", False):  # Run eagerly, it traces a loop for each batch.
            self._update = tf.function(self._update, autograph=False, reduce_retracing=True)

    def update(self, state: Array, answers: Answers) -> Array:
        return _vector(self._update(self._variables(state), *self._arguments(answers)))

    def result(self, state: Array) -> float:
        result = self._metric.stateless_result(self._variables(state))
        return float(np.mean(keras.tree.flatten(result)[0]))

    def _variables(self, state: Array) -> list[Array]:
        variables = self._metric.variables
        parts = np.split(state, np.cumsum([int(np.prod(v.shape)) for v in variables])[:-1])
        return [x.reshape(v.shape).astype(v.dtype) for x, v in zip(parts, variables, strict=True)]

    def _arguments(self, answers: Answers) -> tuple[Any, Any, Any]:
        head, metric, weights = self.head, self._metric, answers.weights.combined
        output = tf.constant(answers.output)
        if head.form is Form.FREE:
            return head.as_given(answers.labels), output, answers.weights.factors
        if not stock_title(metric):
            return head.as_given(head.cleaned(answers.labels)), output, weights
        truth, output = self._for_stock(answers.labels, output)
        # Keras's own metrics take each position alone, and some of them take only matrices.
        width = output.shape[-1] if len(output.shape) > 1 else 1
        by_value = weights is not None and width > 1 and len(weights.shape) == len(output.shape)
        if by_value and isinstance(metric, keras.metrics.MeanMetricWrapper):
            width, by_value = 1, False
        rows = (output.shape.num_elements() // width, -1)
        if weights is not None:
            weights = tf.reshape(over(weights, output), rows)
            by_value |= isinstance(metric, keras.metrics.IoU) and metric.sparse_y_pred
            column = hasattr(metric, "thresholds")
            weights = weights if by_value else weights[:, :1] if column else weights[:, 0]
        return tf.reshape(truth, rows), tf.reshape(output, rows), weights

    def _for_stock(self, labels: Any, output: Any) -> tuple[Any, Any]:
        head, metric, title = self.head, self._metric, stock_title(self._metric)
        assert head.labels is not None
        if isinstance(metric, keras.metrics.IoU) and "binary" not in title:
            if metric.sparse_y_pred and head.kind is not Kind.VALUES:
                output = tf.cast(head.decide(output.numpy()), tf.int32)[..., None]
            sparse = metric.sparse_y_true and head.kind is not Kind.VALUES
            return head.classes(labels) if sparse else head.dense(labels), output
        if self._adapted and "hinge" not in title:
            output = head.probabilities(output)
        yes_or_no = hasattr(metric, "thresholds") or title.startswith("binary")
        as_numbers = head.labels.given_shape != head.shape
        two = head.picks_class and head.width == 2 and getattr(metric, "class_id", None) is None
        if yes_or_no and two and (self._adapted or as_numbers):  # Class 1 is the positive one.
            chances = output if self._adapted else head.probabilities(output)
            return head.dense(labels)[..., 1:], chances[..., 1:]
        return head.classes(labels) if "sparse" in title else head.dense(labels), output


def _vector(variables: list[Any]) -> Array:
    return np.concatenate([np.ravel(variable.numpy()) for variable in variables], dtype=float)
