"""The task is what the user asks for, what the model was compiled with, or else inferred."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerf.core.data import Data, Samples
from kerf.core.errors import KerfError
from kerf.core.user_code import objects_in
from kerf.evaluation import labels as labelling
from kerf.evaluation.choices import ALL, by_output, class_weights
from kerf.evaluation.compiled import compiled_task
from kerf.evaluation.corrupt import usual_outputs, wild_label_notes
from kerf.evaluation.head import Form, Head, Kind
from kerf.evaluation.losses import (
    Formula,
    Loss,
    default_loss,
    find_loss,
    name_of,
    on_logits,
    stock_title,
)
from kerf.evaluation.meters import Answers, RareRecall
from kerf.evaluation.metric import AGREEMENT, COMPARING, DEVIATION, RARE_RECALL, Metric
from kerf.evaluation.output_metrics import LOSS, OWN_NAMES, OutputMetric, meter_for
from kerf.evaluation.task import Task
from kerf.evaluation.weighting import Weights
from kerf.utils.arrays import Array
from kerf.utils.text import gist, suggestion

_MOST_LABELS = 1_000_000
"""The shares of the classes and the mean of the weights are taken from at most this many."""


@dataclass(frozen=True)
class TaskOptions:
    loss: Any = None
    metric: Any = None
    class_weight: Any = None
    ignore_label: int | None = None
    original: Any = None
    """This is the user's model, and `model` is its file if it came from one."""
    model: str | None = None
    objects: Mapping[str, Any] = field(default_factory=dict)
    custom_objects: tuple[str, ...] = ()
    allow_code: bool = False


def infer_task(outputs: Mapping[str, Array], data: Data, options: TaskOptions) -> tuple[Task, Data]:
    """Return the task, and the data with its labels in the form that the task uses.

    `outputs` are the original model's by name, on a few samples.
    """
    inference = _Inference(outputs, data, options)
    return inference.task(), inference.data


class _Inference:
    def __init__(self, outputs: Mapping[str, Array], data: Data, options: TaskOptions) -> None:
        self.data, self._options, self._notes = data, options, list[str]()
        self._outputs = {name: usual_outputs(raw) for name, raw in outputs.items()}
        self._objects = {**objects_in(options.custom_objects), **options.objects}
        self._labelled = list(data.train.labels)
        self._losses = self._asked(options.loss, "loss")
        self._metrics = self._asked(options.metric, "metric")
        self._compiled: dict[str, dict[str, list[Any]]] = {}
        if self._labelled and options.original is not None:
            given = (options.original, options.model, self._objects, options.allow_code)
            for key, value in compiled_task(*given).items():
                with self._or_noted(key):
                    self._compiled[key] = by_output(value, list(outputs), key)
        elif not self._labelled and not (options.class_weight is options.ignore_label is None):
            raise KerfError(
                "The data has no labels, so leave out --class_weight and --ignore_label."
            )

    def _asked(self, given: Any, flag: str) -> dict[str, list[Any]]:
        found = by_output(given, list(self._outputs), flag)
        for name, asked in found.items():
            has_labels = self._labelled if name == ALL else name in self._labelled
            if not has_labels and any(each not in COMPARING for each in asked):
                raise KerfError(
                    f"The data has no labels{f' for {name!r}' if name else ''}, so there is no "
                    f"--loss, and --metric is one of {', '.join(COMPARING)}."
                )
        return found

    @property
    def _judged(self) -> list[str]:
        named = [name for name in self._outputs if self._metrics.get(name)]
        return list(dict.fromkeys([*self._labelled, *named])) or list(self._outputs)[:1]

    @contextmanager
    def _or_noted(self, what: str) -> Iterator[None]:
        """The user didn't ask for what the model was compiled with, so it must not stop the run."""
        try:
            yield
        except KerfError as error:
            self._notes.append(f"The compiled model's {what} is not used: {error}")

    def _from_compile(self, key: str, name: str) -> list[Any]:
        found = self._compiled.get(key, {})
        return found.get(name, found.get(ALL, []))

    def task(self) -> Task:
        heads, losses, output_metrics = [], {}, list[OutputMetric]()
        for index, (name, output) in enumerate(self._outputs.items()):
            if name in self._labelled:
                losses[index] = self._loss(name)
                heads.append(losses[index].formula.head)
            else:
                asked = self._metrics.get(name) or self._metrics.get(ALL, [])
                decides = name in self._judged and AGREEMENT.name in asked
                heads.append(labelling.unlabelled_head(name, output, decides))
        judged = [list(self._outputs).index(name) for name in self._judged]
        for index in judged:
            output_metrics += self._output_metrics(
                index, heads[index], losses.get(index), heads[judged[0]]
            )
        self._notes += wild_label_notes(heads, self.data)
        return Task(tuple(heads), losses, _titled(output_metrics, heads), tuple(self._notes))

    def _loss(self, name: str) -> Loss:
        if asked := self._losses.get(name) or self._losses.get(ALL):
            if len(asked) > 1:
                raise KerfError(
                    "--loss is one loss for all outputs, or one for each, as in "
                    f"{name}:{name_of(asked[0])}."
                )
            return self._fitted(name, asked[0])
        for given in self._from_compile("loss", name)[:1]:
            with self._or_noted(f"loss {name_of(given)}"):
                return self._fitted(name, given)
        return self._fitted(name, None)

    def _fitted(self, name: str, given: Any) -> Loss:
        """Settle an output's meaning under this loss, and put its labels in that form."""
        output, function = self._outputs[name], find_loss(given, self._objects)
        ignored = self._ignored(name, function)
        head = labelling.labelled_head(
            name, output, self.data.train.labels[name], function, ignored
        )
        assert head.labels is not None
        data = Data(*(labelling.with_labels(split, head) for split in vars(self.data).values()))
        truth, weights = _some_labels(data.train, name)
        labels = replace(head.labels, rare=labelling.rare_class(head, truth))
        head = replace(head, labels=replace(labels, class_weights=self._class_weights(head)))
        if function is None:
            given = default_loss(head.kind, labels.form)
            function = find_loss(given, {})
        if isinstance(given, str) and head.kind in (Kind.LOGITS, Kind.BINARY_LOGITS):
            function = function if output.min() >= 0 and output.max() <= 1 else on_logits(function)
        formula = Formula(name_of(given), function, head)
        try:
            sample = _sample(head, output, data.train)
            with tf.GradientTape() as tape:
                tape.watch(watched := tf.constant(output))
                value = Loss(formula)(sample.labels, watched, sample.weights)
            if tape.gradient(value, watched) is None or not np.isfinite(value):
                raise ValueError("it gives no finite value with a gradient")
        except Exception as error:  # The user's function may raise anything.
            raise KerfError(
                f"--loss {formula.name} doesn't suit this model and its labels: {gist(error)}."
            ) from error
        self.data, shares = data, self._from_compile("loss_weights", name)
        factors = (head.class_weights(truth), weights)
        means = (1.0 if each is None else float(np.mean(each)) or 1.0 for each in factors)
        share = float(shares[0]) if shares else 1.0 if self._compiled.get("loss_weights") else None
        return Loss(formula, _unit(formula, output), share, *means)

    def _ignored(self, name: str, loss: Any) -> int | None:
        output, ignored = self._outputs[name], self._options.ignore_label
        if ignored is None:
            metrics = [*self._metrics.get(name, ()), *self._metrics.get(ALL, ())]
            metrics += self._from_compile("metrics", name)
            stock = (x for x in (loss, *metrics) if stock_title(x) and hasattr(x, "get_config"))
            found = (x.get_config().get("ignore_class") for x in stock if not isinstance(x, type))
            return next((int(each) for each in found if each is not None), None)
        # A padding token of 0 in one output doesn't strike out class 0 of a whole sample's label.
        by_position = any(self._outputs[each].ndim > 2 for each in self._labelled)
        is_class = output.ndim <= 2 and 0 <= ignored < max(output[0].size, 2)
        return None if by_position and is_class else ignored

    def _class_weights(self, head: Head) -> Array | None:
        given, outputs = self._options.class_weight, self._labelled
        if isinstance(given, Mapping) and any(isinstance(x, Mapping) for x in given.values()):
            self._asked(dict.fromkeys(given, "weights"), "class_weight")
            given = given.get(head.name)
        elif head.name != outputs[0]:
            return None
        if given is None:
            return None
        if head.labels is None or not head.labels.are_classes:
            raise KerfError(
                f"--class_weight needs classes, and the labels of {head.name!r} are not. Give "
                "sample weights instead."
            )
        return class_weights(given, max(head.width, 2), self.data.train.labels[head.name].classes)

    def _output_metrics(
        self, index: int, head: Head, loss: Loss | None, first: Head
    ) -> list[OutputMetric]:
        sample = _sample(head, self._outputs[head.name], self.data.train)
        formula = loss.formula if loss else None

        def output_metric(
            given: Any, compiled: bool = False, weighted: bool = True
        ) -> OutputMetric:
            try:  # It is better to fail now than after the search.
                metric, meter = meter_for(given, formula, head, sample, self._objects, compiled)
                meter.result(meter.update(meter.start, sample))
            except Exception as error:  # The user's function may raise anything.
                known = [*OWN_NAMES, *dir(keras.metrics)]
                hint = "" if name_of(given) in known else suggestion(name_of(given), known)
                raise KerfError(
                    f"--metric {name_of(given)} doesn't suit this model and its labels: "
                    f"{gist(error, 160)}.{hint}"
                ) from error
            return OutputMetric(metric, meter, index, weighted)

        alike = (head.kind is Kind.VALUES) == (first.kind is Kind.VALUES)
        asked = self._metrics.get(head.name) or (self._metrics.get(ALL, []) if alike else [])
        found = [output_metric(given) for given in asked]
        for key in () if found else ("metrics", "weighted_metrics"):
            for given in self._from_compile(key, head.name):
                with self._or_noted("metric"):
                    found.append(output_metric(given, True, key == "weighted_metrics"))
        found = found or [output_metric(self._default_metric(head, formula))]
        if head.labels and head.labels.rare:
            names, number = self.data.train.labels[head.name].classes, head.labels.rare[0]
            metric = Metric(f"{RARE_RECALL} {names[number] if names else number}", True)
            found.append(OutputMetric(metric, RareRecall(head), index))
        return [replace(found[0], held=True), *found[1:]]

    def _default_metric(self, head: Head, loss: Formula | None) -> str:
        if loss is None or head.labels is None:
            return DEVIATION.name if head.kind is Kind.VALUES else AGREEMENT.name
        title = stock_title(loss.function)
        if head.form is Form.FREE:
            return "edit_distance" if title == "ctc" else LOSS
        if head.kind is not Kind.VALUES:
            return "accuracy" if head.labels.are_classes else LOSS
        by_flag = isinstance(self._options.loss, str) and title
        return "mean_squared_error" if by_flag or title == "meansquarederror" else LOSS


def _some_labels(samples: Samples, name: str) -> tuple[Array, Array | None]:
    """Return labels and sample weights, without reading the inputs."""
    count = max(_MOST_LABELS // math.prod(samples.labels[name].shape), 2)
    rows = np.sort(samples.draw(count, 0, "labels").rows)
    weights = samples.weights.get(name)
    return samples.labels[name].read(rows), weights.read(rows) if weights else None


def _sample(head: Head, output: Array, samples: Samples) -> Answers:
    """Return answers to try a function on. The labels need not be those of these outputs."""
    if head.labels is None:
        return Answers(output, None, output, Weights())
    rows = np.resize(samples.draw(len(output), 0, "labels").rows, len(output))
    labels, weights = samples.labels[head.name].read(rows), samples.weights.get(head.name)
    return Answers(output, labels, output, head.weights(labels, weights and weights.read(rows)))


def _unit(formula: Formula, output: Array) -> float:
    """Return the loss of always answering the mean, were the original's outputs the labels."""
    head = formula.head
    if stock_title(formula.function) == "ctc":  # It adds up over the steps.
        return float(head.shape[0])
    if head.kind is not Kind.VALUES or head.form is Form.FREE:
        return 1.0
    guess = np.broadcast_to(output.mean(axis=0), output.shape)
    unit = float(np.mean(formula.values(tf.constant(output), guess, Weights())))
    return unit if 0 < unit < math.inf else 1.0


def _titled(output_metrics: list[OutputMetric], heads: list[Head]) -> tuple[OutputMetric, ...]:
    several = len({output_metric.output for output_metric in output_metrics}) > 1
    titles = list[str]()
    for output_metric in output_metrics:
        title = f"{heads[output_metric.output].name} " * several + output_metric.metric.name
        title = f"weighted {title}" if title in titles and output_metric.weighted else title
        titles.append(f"{title} {len(titles) + 1}" if title in titles else title)
    return tuple(
        replace(output_metric, title=title)
        for output_metric, title in zip(output_metrics, titles, strict=True)
    )
