"""Works out the task from the model's outputs and the labels."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerf.core.data import Batch, Data, Samples
from kerf.core.errors import KerfError
from kerf.core.settings import Settings
from kerf.core.task import AGREEMENT, DEVIATION, Head, Kind, Task
from kerf.utils.arrays import Array
from kerf.utils.text import gist, suggestion

_LOWER_IS_BETTER = re.compile(
    r"error|entropy|hinge|divergence|poisson|cosh|huber|false|deviation|^(mse|mae|mape|msle|kld)$",
    re.IGNORECASE,
)


def infer_task(outputs: Sequence[Array], data: Data, settings: Settings) -> tuple[Task, Data]:
    """The task, and the data with its labels in the form that the task uses.

    `outputs` are the original model's, on a few samples.
    """
    splits = [data.train, data.validation, data.test]
    names = list(data.train.labels)
    if not names and (settings.loss or settings.metric):
        raise KerfError("--loss and --metric need labels, and the data has no y_train.")
    heads = []
    for index, raw in enumerate(outputs):
        output = np.asarray(raw, dtype=np.float32)
        if not np.isfinite(output).all():
            raise KerfError(
                "The model's outputs on this data hold NaN or infinity. Check its weights, "
                "--input_scale and --input_offset."
            )
        spread = float(output.var(axis=0).mean()) or float(np.square(output).mean()) or 1.0
        if not names:
            heads.append(
                Head(Kind.PROBABILITIES if _sums_to_one(output) else Kind.VALUES, spread, None)
            )
            continue
        name = names[index]
        kind = _kind(output, data.train.labels[name], settings.loss)
        heads.append(Head(kind, spread, _loss(settings.loss, kind, output.shape[-1])))
        splits = [_with_labels(split, name, heads[-1], output.shape[1:]) for split in splits]
    data = Data(*splits)
    metric = settings.metric or _default_metric(heads[0])
    task = Task(tuple(heads), metric, not _LOWER_IS_BETTER.search(metric))
    _try_out(task, outputs, data.train.take(np.zeros(len(outputs[0]), dtype=int)), settings)
    return task, data


def _sums_to_one(output: Array) -> bool:
    if output.ndim < 2 or output.shape[-1] < 2 or output.min() < 0:
        return False
    return bool(np.allclose(output.sum(axis=-1), 1, atol=2e-2))


def _is_whole(labels: Array) -> bool:
    return labels.dtype.kind in "iub" or bool((labels == np.round(labels)).all())


def _kind(output: Array, labels: Array, loss: str | None) -> Kind:
    if _sums_to_one(output):
        return Kind.PROBABILITIES
    loss = (loss or "").lower()
    if loss and not re.search("entropy|hinge|^[bc]ce$", loss):
        return Kind.VALUES
    if output.ndim > 1 and output.shape[-1] > 1 and labels[0].size != output[0].size:
        return Kind.LOGITS if _is_whole(labels) else Kind.VALUES
    if not loss and not np.isin(labels, (0, 1)).all():
        return Kind.VALUES
    one_hot = output.ndim > 1 and output.shape[-1] > 1 and (labels.sum(axis=-1) == 1).all()
    if output.min() >= 0 and output.max() <= 1:
        return Kind.BINARY_PROBABILITIES
    return Kind.LOGITS if one_hot and "binary" not in loss else Kind.BINARY_LOGITS


def _with_labels(split: Samples, name: str, head: Head, shape: tuple[int, ...]) -> Samples:
    labels = split.labels[name]
    wanted = shape
    if head.picks_class:
        wanted = shape[:-1]
        if labels.shape[1:] == shape:
            labels = labels.argmax(axis=-1)
    if [n for n in labels.shape[1:] if n != 1] != [n for n in wanted if n != 1]:
        raise KerfError(
            f"Each label has shape {split.labels[name].shape[1:]}, which doesn't fit the model's "
            f"output {name!r} of shape {shape}. Give class numbers, or labels of that shape."
        )
    if head.picks_class and not (
        _is_whole(labels) and labels.min() >= 0 and labels.max() < shape[-1]
    ):
        raise KerfError(
            f"The model's output {name!r} has {shape[-1]} classes, so labels are whole numbers "
            f"from 0 to {shape[-1] - 1}; these run from {labels.min():g} to {labels.max():g}."
        )
    labels = labels.reshape(-1, *wanted).astype(np.int32 if head.picks_class else np.float32)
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


def _default_metric(head: Head) -> str:
    if head.loss is None:
        return DEVIATION if head.kind is Kind.VALUES else AGREEMENT
    return "mean_squared_error" if head.kind is Kind.VALUES else "accuracy"


def _try_out(task: Task, outputs: Sequence[Array], batch: Batch, settings: Settings) -> None:
    """Fail now, not after the search, if the user's loss or metric doesn't suit the model."""
    if task.metric == "accuracy" and task.heads[0].kind is Kind.VALUES:
        raise KerfError("--metric accuracy needs classes, and the model gives values. Try mae.")
    try:
        task.evaluate(lambda _: list(outputs), [batch], lambda _: list(outputs))
    except Exception as error:
        raise KerfError(
            f"--metric is a Keras metric name that suits the model; {task.metric!r} failed: "
            f"{gist(error, 120)}.{suggestion(task.metric, ['accuracy', *dir(keras.metrics)])}"
        ) from error
    if settings.loss:
        try:
            task.label_loss(batch.labels, outputs)
        except Exception as error:
            raise KerfError(
                f"--loss {settings.loss} doesn't suit this model and its labels: {gist(error)}."
            ) from error
