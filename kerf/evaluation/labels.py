"""The meaning of an output is inferred from its values, its labels and its loss."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from kerf.core.column import Column, Extent
from kerf.core.data import Samples
from kerf.core.errors import KerfError
from kerf.evaluation.head import Form, Head, Kind, Labels, Usual
from kerf.evaluation.losses import stock_title
from kerf.utils.arrays import Array
from kerf.utils.text import gist

_FOR_CLASSES = re.compile("entropy|hinge|dice|tversky|kl|ctc")
_RARE = 0.2
"""A class with less than this part of an even share hardly shows in the accuracy."""
_ENOUGH_OF_A_CLASS = 5
_MOST_CLASSES = 100
"""Among more classes, such as tokens, rare ones are the rule."""


def _spread(output: Array) -> float:
    return float(output.var(axis=0).mean()) or float(np.square(output).mean()) or 1.0


def _sums_to_one(output: Array) -> bool:
    if output.ndim < 2 or output.shape[-1] < 2 or output.min() < 0:
        return False
    return bool(np.allclose(output.sum(axis=-1), 1, atol=2e-2))


def unlabelled_head(name: str, output: Array, decides: bool) -> Head:
    """Only the user can tell logits from other values, by asking for the agreement."""
    if _sums_to_one(output):
        kind = Kind.PROBABILITIES
    elif not decides:
        kind = Kind.VALUES
    elif output.min() >= 0 and output.max() <= 1:
        kind = Kind.BINARY_PROBABILITIES
    else:
        kind = Kind.LOGITS if output.ndim > 1 and output.shape[-1] > 1 else Kind.BINARY_LOGITS
    return _head(name, kind, output, None)


def labelled_head(name: str, output: Array, column: Column, loss: Any, ignored: int | None) -> Head:
    shape, title = output.shape[1:], stock_title(loss)
    extent = _counted(column, ignored).extent
    low, high, whole = extent
    kind = _kind(output, column, extent, loss)
    dense = _squeezed(column.shape) == _squeezed(shape)
    sparse = kind.picks_class and _squeezed(column.shape) == _squeezed(shape[:-1])
    in_range = whole and low >= 0 and high < (shape[-1] if shape else 1)
    if title in ("ctc", "circle") or (
        loss and not title and not dense and not (sparse and in_range)
    ):
        kind = kind if title == "ctc" or kind is Kind.PROBABILITIES else Kind.VALUES
        labels = Labels(Form.FREE, column.shape, False)
    elif kind.picks_class:
        form = Form.DENSE if dense and not column.is_one_hot else Form.CLASSES
        labels = Labels(form, column.shape, True, ignored)
    else:
        signs = "hinge" in title and low == -1
        labels = Labels(
            Form.DENSE, column.shape, whole and (low >= 0 or signs) and high <= 1, ignored
        )
    return _head(name, kind, output, labels)


def _head(name: str, kind: Kind, output: Array, labels: Labels | None) -> Head:
    spread = _spread(output if kind is Kind.VALUES else output[:8])
    return Head(name, kind, output.shape[1:], spread, labels, Usual.of(kind, output))


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _counted(column: Column, ignored: int | None) -> Column:
    return column if ignored is None else column.mapped(lambda x: np.where(x == ignored, 0, x))


def _kind(output: Array, labels: Column, extent: Extent, loss: Any) -> Kind:
    if _sums_to_one(output):
        return Kind.PROBABILITIES
    title = stock_title(loss)
    if title and not _FOR_CLASSES.search(title):
        return Kind.VALUES
    low, high, whole = extent
    if title == "ctc":
        return Kind.LOGITS
    if output.ndim > 1 and output.shape[-1] > 1 and math.prod(labels.shape) != output[0].size:
        return Kind.LOGITS if whole else Kind.VALUES
    if not title and not labels.classes and not (whole and low >= 0 and high <= 1):
        return Kind.VALUES
    if output.min() >= 0 and output.max() <= 1:
        return Kind.BINARY_PROBABILITIES
    if labels.is_one_hot and "binary" not in title:
        return Kind.LOGITS
    return Kind.VALUES if not title and _aims_at_labels(output, labels) else Kind.BINARY_LOGITS


def _aims_at_labels(output: Array, labels: Column) -> bool:
    """A squared error draws the outputs to 0 and 1, and their mean to that of the labels.

    Logits that stay this close together have the mean of the labels' log-odds.
    """
    share = float(np.mean(next(labels.chunks())[1] == 1))
    near = np.mean(np.abs(output - 0.5) < 1) >= 0.9
    return bool(near and abs(output.mean() - share) < 0.25)


def with_labels(split: Samples, head: Head) -> Samples:
    """Return the samples with this output's labels checked, and in the head's form."""
    assert head.labels is not None
    labels, name, shape = split.labels[head.name], head.name, head.shape
    wanted = {Form.CLASSES: shape[:-1], Form.DENSE: shape, Form.FREE: labels.shape}[
        head.labels.form
    ]
    if head.form is Form.CLASSES and labels.shape == shape:
        labels = labels.mapped(lambda values: values.argmax(axis=-1))
    if _squeezed(labels.shape) != _squeezed(wanted):
        raise KerfError(
            f"Each label has shape {split.labels[name].shape}, which doesn't fit the model's "
            f"output {name!r} of shape {shape}. Give class numbers, labels of that shape, or the "
            "--loss that reads these, such as ctc."
        )
    classes = head.width if head.picks_class else 2
    if labels.classes and head.form is not Form.FREE and len(labels.classes) != classes:
        raise KerfError(
            f"The model's output {name!r} has {classes} classes, and the labels name "
            f"{len(labels.classes)}: {gist(', '.join(labels.classes), 100)}. Give all of the "
            "model's classes, in its order, as --class_names."
        )
    if head.form is Form.CLASSES:
        _check_classes(head, _counted(labels, head.labels.ignored).extent)
    dtype = np.int32 if head.form is Form.CLASSES else np.float32
    labels = labels.reshaped(wanted).mapped(lambda values: values.astype(dtype))
    return dataclasses.replace(split, labels={**split.labels, name: labels})


def _check_classes(head: Head, extent: Extent) -> None:
    low, high, whole = extent
    if not (whole and low >= 0 and high < head.width):
        raise KerfError(
            f"The model's output {head.name!r} has {head.width} classes, so labels are whole "
            f"numbers from 0 to {head.width - 1}; these run from {low:g} to {high:g}. If they "
            "stand for those, list them in the model's order as --class_names. If one marks "
            f"padding or no label, give --ignore_label {low if low < 0 else high:g}."
        )


def rare_class(head: Head, labels: Array) -> tuple[int, float] | None:
    count = head.width if head.picks_class else 2
    if head.labels is None or not head.labels.are_classes or count > _MOST_CLASSES:
        return None
    classes, counted = np.asarray(head.classes(labels)), head.weights(labels).counted
    counts = np.bincount(classes.ravel(), None if counted is None else np.ravel(counted), count)
    rarest = int(np.argmin(np.where(counts >= _ENOUGH_OF_A_CLASS, counts, np.inf)))
    share = float(counts[rarest] / max(counts.sum(), 1))
    return (rarest, share) if 0 < share < _RARE / count else None
