"""A loss comes as a name, a function or an object, and gets its labels in the form it expects."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from kerf.core.errors import KerfError
from kerf.evaluation.head import Form, Head, Kind
from kerf.evaluation.weighting import Weights, over
from kerf.utils.text import suggestion

_INFERRED = (None, "crossentropy", "ce")


def title_of(thing: Any) -> str:
    """Return the name of a function, or of an object's class."""
    return str(getattr(thing, "__name__", type(thing).__name__))


def name_of(thing: Any) -> str:
    return thing if isinstance(thing, str) else str(getattr(thing, "name", title_of(thing)))


def stock_title(thing: Any) -> str:
    """Return the title of one of Keras's own losses or metrics, and nothing for the user's."""
    stock = getattr(thing, "__module__", "").startswith("keras.")
    title = title_of(thing).lower().replace("_", "")
    return title if stock and not title.endswith("wrapper") else ""


def find_loss(given: Any, objects: Mapping[str, Any]) -> Any:
    """Return a function or a `keras.Loss`, or None where the outputs are to decide."""
    if given in _INFERRED:
        return None
    try:
        return keras.losses.get(objects.get(given, given) if isinstance(given, str) else given)
    except (ValueError, TypeError) as error:
        raise KerfError(
            f"--loss is a Keras loss name, or one in --custom_objects; got {given!r}."
            + suggestion(str(given), dir(keras.losses))
        ) from error


def default_loss(kind: Kind, form: Form) -> str:
    if kind.picks_class:
        return "sparse_" * (form is Form.CLASSES) + "categorical_crossentropy"
    return "mean_squared_error" if kind is Kind.VALUES else "binary_crossentropy"


def on_logits(loss: Any) -> Any:
    """Return a cross-entropy that was given by name alone, set to take logits."""
    if "crossentropy" not in stock_title(loss):
        return loss
    if isinstance(loss, keras.Loss):
        return type(loss)(from_logits=True)
    wrapped = partial(loss, from_logits=True)
    vars(wrapped).update(__name__=loss.__name__, __module__=loss.__module__)
    return wrapped


@dataclass(frozen=True)
class Formula:
    """This is a loss, or a function that serves as a metric, bound to one output."""

    name: str
    function: Any
    head: Head

    def values(self, labels: Any, output: Any, weights: Weights) -> Any:
        """Return the values before they are weighted and reduced."""
        head, title = self.head, stock_title(self.function)
        output = tf.cast(output, tf.float32)
        if head.form is Form.FREE:
            return self._call(head.as_given(labels), output)
        if not title:
            values = self._call(head.as_given(head.cleaned(labels)), output)
            # A function that reduces the positions itself must see which of them are ignored.
            reduces = self._reduces(values, weights)
            return self._call(head.as_given(labels), output) if reduces else values
        truth = head.classes(labels) if "sparse" in title else head.dense(labels)
        if not head.picks_class and _rank(weights.combined) == len(output.shape):
            truth, output = truth[..., None], output[..., None]  # Keras averages the last axis.
        values = self._call(truth, output)
        if self._reduces(values, weights):  # Dice, for one, is blind to answers of zero.
            counted = over(weights.counted, output)
            return self._call(truth * counted, output * counted)
        return values

    @staticmethod
    def _reduces(values: Any, weights: Weights) -> bool:
        return len(values.shape) < min(_rank(weights.counted), 2)

    def _call(self, truth: Any, output: Any) -> Any:
        function: Callable[..., Any] = self.function
        if not isinstance(function, keras.Loss):
            if len(truth.shape) + 1 == len(output.shape) and output.shape[-1] == 1:
                truth = truth[..., None]
            elif len(truth.shape) == len(output.shape) + 1 and truth.shape[-1] == 1:
                truth = truth[..., 0]
        elif inspect.getattr_static(function, "call") is not keras.Loss.call:
            function = function.call
        return tf.cast(function(tf.cast(truth, tf.float32), output), tf.float32)


def _rank(tensor: Any) -> int:
    return 0 if tensor is None else len(tensor.shape)


@dataclass(frozen=True)
class Loss:
    formula: Formula
    unit: float = 1.0
    """This is about the loss of a guess, which puts it on the scale of the divergence."""
    share: float | None = None
    """This is its entry in the compiled model's `loss_weights`."""
    mean_class_weight: float = 1.0
    mean_sample_weight: float = 1.0

    def weights(self, labels: Any, given: Any, mask: Any) -> Weights:
        """Return the weights for training, which average 1 over the training samples."""
        head = self.formula.head
        weights = head.weights(labels, given, mask)
        if given is not None:
            weights = weights.times(1 / self.mean_sample_weight)
        if (by_class := head.class_weights(labels)) is not None:
            weights = weights.times(by_class / self.mean_class_weight)
        return weights

    def __call__(self, labels: Any, output: Any, weights: Weights) -> Any:
        if self.formula.head.form is Form.FREE:  # Its positions are not those of the mask.
            weights = Weights(None, weights.factors)
        return weights.mean(self.formula.values(labels, output, weights))
