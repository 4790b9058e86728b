"""The task is inferred from the model's outputs and the labels."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerf.core.column import Column
from kerf.core.data import Batch, Data, Samples
from kerf.core.errors import KerfError
from kerf.evaluation.metric import ACCURACY, AGREEMENT, DEVIATION, Metric
from kerf.evaluation.task import Head, Kind, Task
from kerf.utils.arrays import Array
from kerf.utils.text import gist, suggestion


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    loss: str | None
    metric: str | None


def infer_task(outputs: Mapping[str, Array], data: Data, options: TaskOptions) -> tuple[Task, Data]:
    """Return the task, and the data with its labels in the form that the task uses.

    `outputs` are the original model's by name, on a few samples.
    """
    splits = [data.train, data.validation, data.test]
    compares = options.metric in (AGREEMENT.name, DEVIATION.name)
    if not data.train.labels and (options.loss or (options.metric and not compares)):
        raise KerfError(
            f"The data has no labels, so there is no --loss, and --metric is {AGREEMENT.name} or "
            f"{DEVIATION.name}."
        )
    heads: list[Head] = []
    for name, raw in outputs.items():
        output = np.asarray(raw, dtype=np.float32)
        if not np.isfinite(output).all():
            raise KerfError(
                "The model's outputs on this data hold NaN or infinity. Check its weights, "
                "--input_scale and --input_offset."
            )
        spread = float(output.var(axis=0).mean()) or float(np.square(output).mean()) or 1.0
        if name not in data.train.labels:
            decides = options.metric == AGREEMENT.name and not heads and not data.train.labels
            heads.append(Head(_unlabelled_kind(output, decides), spread, None))
            continue
        kind = _kind(output, data.train.labels[name], options.loss)
        heads.append(Head(kind, spread, _loss(options.loss, kind, output.shape[-1])))
        splits = [_with_labels(split, name, heads[-1], output.shape[1:]) for split in splits]
    data = Data(*splits)
    default = _default_metric(next((h for h in heads if h.loss), heads[0]))
    task = Task(tuple(heads), Metric.named(options.metric) if options.metric else default)
    arrays = list(outputs.values())
    _try_out(task, arrays, data.train.take(np.zeros(len(arrays[0]), dtype=int)), options)
    return task, data


def _sums_to_one(output: Array) -> bool:
    if output.ndim < 2 or output.shape[-1] < 2 or output.min() < 0:
        return False
    return bool(np.allclose(output.sum(axis=-1), 1, atol=2e-2))


def _unlabelled_kind(output: Array, decides: bool) -> Kind:
    """Only the user can tell logits from other values, by asking for the agreement."""
    if _sums_to_one(output):
        return Kind.PROBABILITIES
    if not decides:
        return Kind.VALUES
    if output.min() >= 0 and output.max() <= 1:
        return Kind.BINARY_PROBABILITIES
    return Kind.LOGITS if output.ndim > 1 and output.shape[-1] > 1 else Kind.BINARY_LOGITS


def _kind(output: Array, labels: Column, loss: str | None) -> Kind:
    if _sums_to_one(output):
        return Kind.PROBABILITIES
    loss = (loss or "").lower()
    if loss and not re.search("entropy|hinge|^[bc]ce$", loss):
        return Kind.VALUES
    if output.ndim > 1 and output.shape[-1] > 1 and math.prod(labels.shape) != output[0].size:
        return Kind.LOGITS if labels.extent.whole else Kind.VALUES
    low, high, whole = labels.extent
    if not loss and not labels.classes and not (whole and low >= 0 and high <= 1):
        return Kind.VALUES
    if output.min() >= 0 and output.max() <= 1:
        return Kind.BINARY_PROBABILITIES
    return Kind.LOGITS if labels.is_one_hot and "binary" not in loss else Kind.BINARY_LOGITS


def _with_labels(split: Samples, name: str, head: Head, shape: tuple[int, ...]) -> Samples:
    labels = split.labels[name]
    wanted = shape
    if head.picks_class:
        wanted = shape[:-1]
        if labels.shape == shape:
            labels = labels.mapped(lambda values: values.argmax(axis=-1))
    if [n for n in labels.shape if n != 1] != [n for n in wanted if n != 1]:
        raise KerfError(
            f"Each label has shape {split.labels[name].shape}, which doesn't fit the model's "
            f"output {name!r} of shape {shape}. Give class numbers, or labels of that shape."
        )
    classes = shape[-1] if head.picks_class else 2
    if labels.classes and len(labels.classes) != classes:
        raise KerfError(
            f"The model's output {name!r} has {classes} classes, and the labels name "
            f"{len(labels.classes)}: {gist(', '.join(labels.classes), 100)}. Give all of the "
            "model's classes, in its order, as --class_names."
        )
    low, high, whole = labels.extent
    if head.picks_class and not (whole and low >= 0 and high < classes):
        raise KerfError(
            f"The model's output {name!r} has {shape[-1]} classes, so labels are whole numbers "
            f"from 0 to {shape[-1] - 1}; these run from {low:g} to {high:g}. If they stand for "
            "those, list them in the model's order as --class_names."
        )
    dtype = np.int32 if head.picks_class else np.float32
    labels = labels.reshaped(wanted).mapped(lambda values: values.astype(dtype))
    return dataclasses.replace(split, labels={**split.labels, name: labels})


def _loss(name: str | None, kind: Kind, classes: int) -> Any:
    from_logits = kind in (Kind.LOGITS, Kind.BINARY_LOGITS)
    picks_class = kind in (Kind.PROBABILITIES, Kind.LOGITS)
    if name is None:
        name = "sparse_categorical_crossentropy" if picks_class else "binary_crossentropy"
        name = "mean_squared_error" if kind is Kind.VALUES else name
    try:
        loss = keras.losses.get(name)
    except (ValueError, TypeError) as error:
        raise KerfError(
            f"--loss is a Keras loss name; got {name!r}.{suggestion(name, dir(keras.losses))}"
        ) from error
    title = getattr(loss, "__name__", type(loss).__name__).lower()
    options = {"from_logits": from_logits} if "crossentropy" in title else {}
    if isinstance(loss, keras.losses.Loss):
        loss, options = type(loss)(**options), {}
    one_hot = picks_class and "sparse" not in title

    def mean_loss(labels: Any, output: Any) -> Any:
        labels = keras.ops.one_hot(labels, classes) if one_hot else labels
        return keras.ops.mean(loss(labels, output, **options))

    mean_loss.__name__ = name
    return mean_loss


def _default_metric(head: Head) -> Metric:
    if head.loss is None:
        return DEVIATION if head.kind is Kind.VALUES else AGREEMENT
    return Metric.named("mean_squared_error") if head.kind is Kind.VALUES else ACCURACY


def _try_out(task: Task, outputs: Sequence[Array], batch: Batch, options: TaskOptions) -> None:
    """Fail now, not after the search, if the user's loss or metric doesn't suit the model."""
    if task.metric in (ACCURACY, AGREEMENT) and task.head.kind is Kind.VALUES:
        raise KerfError(
            f"--metric {task.metric.name} needs classes, and the model gives values. Try mae."
        )
    try:
        task.evaluate(lambda _: list(outputs), [batch], lambda _: list(outputs))
    except Exception as error:
        raise KerfError(
            f"--metric is a Keras metric name that suits the model; {task.metric.name!r} failed: "
            f"{gist(error, 120)}.{suggestion(task.metric.name, ['accuracy', *dir(keras.metrics)])}"
        ) from error
    if options.loss:
        try:
            task.label_loss(batch.labels, outputs)
        except Exception as error:
            raise KerfError(
                f"--loss {options.loss} doesn't suit this model and its labels: {gist(error)}."
            ) from error
