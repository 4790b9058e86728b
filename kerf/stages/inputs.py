"""This module turns the user's model and data into a checked `Job`."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerf.config import targets
from kerf.config.checks import UserObjects
from kerf.config.settings import Settings
from kerf.core import checkpoint
from kerf.core.column import Column
from kerf.core.data import Data, ModelPorts, Port, Raw, Samples
from kerf.core.devices import Devices
from kerf.core.errors import KerfError
from kerf.core.execution import Execution
from kerf.core.user_code import find_object, is_function
from kerf.data_sources.binding import bind
from kerf.data_sources.loading import load_data
from kerf.data_sources.options import DataOptions
from kerf.data_sources.preprocessing import preprocessed
from kerf.data_sources.sequences import unpadded
from kerf.data_sources.spaces import with_spaces
from kerf.data_sources.splits import fingerprints, weight_fingerprints
from kerf.evaluation.chance import warn_near_chance
from kerf.evaluation.corrupt import without_wild_labels
from kerf.evaluation.function import Evaluation
from kerf.evaluation.inference import TaskOptions, infer_task
from kerf.evaluation.job import Job, JobOptions
from kerf.evaluation.scale_check import check_scaling
from kerf.evaluation.task import Task
from kerf.nets import builtin
from kerf.nets.checks import check_copy, check_outputs, check_tokens, warn_of_unknown_words
from kerf.nets.hub.tasks import hub_classes, raw_ports, taking_texts
from kerf.nets.net import Net
from kerf.nets.picking import check_picks
from kerf.nets.ports import graph_ports
from kerf.nets.tree import is_graph
from kerf.nets.vocabularies import words_by_input
from kerf.recovery.fine_tuning import can_augment
from kerf.run.resuming import is_finished
from kerf.stages.described import described
from kerf.stages.models import decoder_apart, opened_if_needed, own_model, wrapped
from kerf.targets.deployment import Deployment, TimingOptions
from kerf.targets.simulation import SimulatedDeployment
from kerf.utils.bundles import digest
from kerf.utils.console import Console
from kerf.utils.text import gist

_TRIAL_INPUT_VALUES = 400_000
_TRIAL_OUTPUT_VALUES = 20_000_000
"""These bound the batch that the task is inferred from: a second's work, and 80 MB of outputs."""


def load_inputs(
    given: UserObjects, settings: Settings, console: Console
) -> tuple[Settings, Job, Execution]:
    """The settings come back with the default model and dataset filled in."""
    if keras.backend.backend() != "tensorflow":
        raise KerfError("Kerf needs Keras's TensorFlow backend. Set KERAS_BACKEND=tensorflow.")
    devices = Devices.of(given.strategy or settings.strategy)  # A cluster must come before any op.
    if given.model is None:
        settings = dataclasses.replace(settings, model=settings.model or "lenet")
    is_builtin = settings.model in builtin.NAMES
    model, preprocessor = (None, None) if is_builtin else own_model(given, settings)
    targets.deployed(settings).exporter.check_model(model)
    source = given.data
    if source is None:
        if settings.dataset is None and model is not None:
            raise KerfError("Your own model needs its data: give --dataset, such as a .npz file.")
        settings = dataclasses.replace(settings, dataset=settings.dataset or "digits")
        source = settings.dataset
    if model is not None and settings.train_steps:
        console.warn("--train_steps has no effect: only built-in nets are trained from scratch.")
    takes = raw_ports(preprocessor, _known_ports(model))
    asked = {"metric": settings.metric, **given.task}
    function = _function(asked.pop("evaluate", settings.evaluate))
    has_loss = bool(asked.get("loss", settings.loss))
    reading = settings.pick(DataOptions, keeps_targets=bool(function), has_loss=has_loss)
    data = load_data(source, reading, console, takes)
    if model is None:
        model = builtin.build(str(settings.model), data.train, settings.seed)
    with _failure_explained():
        check_outputs(net := wrapped(model, data.train))
        net, data = _bound(net, data, preprocessor, takes, settings)
        few = data.train.draw(3, 0, "task").take(slice(None)).inputs
        check_copy(net.with_model(model), net, [values[:2] for values in few])
        net = opened_if_needed(net, preprocessor, few, settings, console)
        net, data = decoder_apart(net, data, few)
        if net.decoder and not function:
            console.warn(
                "The model decodes its outputs, and Kerf compares only the heads before that. Give "
                "--evaluate to judge it by a figure such as mAP."
            )
        trial = _trial_samples(net, data.train)
        warn_of_unknown_words(net, trial.take(slice(None)).inputs, console)
        asked["metric"] = asked["metric"] or _usual_metric(model, data)
        options = settings.pick(TaskOptions, **asked, original=model, objects=given.objects)
        try:
            task, data = _task(net, trial, data, options)
        except KerfError as error:
            if has_loss or not function or not data.train.labels:
                raise
            console.say(f"Only --evaluate reads the labels. {gist(error, 120)}")
            task, data = _task(net, trial, data.unlabelled(), options)
    net = described(net, task, data, preprocessor, settings.pick(DataOptions), console)
    for target in () if settings.inspect or is_finished(settings) else targets.exported(settings):
        net = target.exporter.adopted(net, few, console)
    for note in task.notes:
        console.warn(note)
    job = Job(net, net, task, data, settings.pick(JobOptions), None if is_builtin else model)
    can_augment(net, settings.augment)
    check_picks(net, job.rules)
    _ = job.left_alone
    if min(settings.batch_size, len(data.train)) < devices.replicas:
        raise KerfError(f"--batch_size must give each of the {devices.replicas} devices a sample.")
    if not is_builtin:
        if preprocessor is None and _scale_is_open(settings):
            check_scaling(job)
        warn_near_chance(job, console)
    job = _judged_by(function, job, console) if function else job
    return settings, job, Execution(console, devices, given.clock)


def _function(given: Any) -> Any:
    if isinstance(given, str) and is_function(given):
        given = find_object(given, "--evaluate")
    if given is not None and not callable(given):
        raise KerfError(f"--evaluate is a function, or file.py:function; got {given!r}.")
    return given


def _judged_by(function: Any, job: Job, console: Console) -> Job:
    evaluation = Evaluation(function, job.net, job.profile.batch_size())
    if not evaluation.takes_data:
        console.warn(
            "--evaluate brings its own data, so the figures have no sampling error, and any choice "
            "between finalists is made on the data that is reported. Let it take (predict, "
            "batches), and Kerf keeps the test split apart."
        )
    return dataclasses.replace(job, task=evaluation.added_to(job.task, job.data.validation))


def without_padding(job: Job) -> Job:
    net, splits = job.net, vars(job.data).values()
    data = Data(*(unpadded(samples, net.inputs, net.outputs) for samples in splits))
    return job if data.train is job.data.train else dataclasses.replace(job, data=data)


def deployment_for(settings: Settings, job: Job, execution: Execution) -> Deployment:
    target, options = targets.deployed(settings), settings.pick(TimingOptions)
    kind = SimulatedDeployment if target.simulated else Deployment
    return kind(target, bool(settings.deploy), job, options, execution)


def digests(job: Job) -> dict[str, str]:
    """These tell whether a resumed run has the same inputs. Some samples stand for the data."""
    samples = []
    data = Data(*map(_as_digested, vars(job.data).values()))
    for split in vars(without_wild_labels(job.task.heads, data)).values():
        drawn = split.draw(256, 0, "digest")
        weights = [weight_fingerprints(drawn)] if split.weights else []
        samples.append((len(split), fingerprints(drawn, with_labels=True), *weights))
    origin = job.net.origin
    return {"model": (origin.net if origin else job.net).digest(), "dataset": digest(samples)}


def _as_digested(samples: Samples) -> Samples:
    """Return a split as earlier releases made it, so that their runs keep their digest."""
    inputs = {name: column.stripped or column for name, column in samples.inputs.items()}
    rows = samples.rows if samples.random_rows is None else samples.random_rows
    return dataclasses.replace(samples, inputs=inputs, rows=rows)


def _scale_is_open(settings: Settings) -> bool:
    """A run that is resumed has settled its scale, and timings don't depend on one."""
    if (
        settings.input_scale is not None
        or np.any(settings.input_offset)
        or settings.measure_latency
    ):
        return False
    folder = Path(settings.output_dir or "").expanduser()
    return not (
        is_finished(settings) or (settings.resume and (folder / checkpoint.FOLDER).is_dir())
    )


def _known_ports(model: Any) -> ModelPorts:
    return ModelPorts(*graph_ports(model)) if is_graph(model) else ModelPorts()


@contextmanager
def _failure_explained() -> Iterator[None]:
    try:
        yield
    except KerfError:
        raise
    except Exception as error:  # The user's layers may raise anything.
        raise KerfError(
            f"The model fails on this data: {gist(error)}. Check that the data is what the model "
            "was trained on."
        ) from error


def _bound(
    net: Net, data: Data, preprocessor: Any, takes: ModelPorts, settings: Settings
) -> tuple[Net, Data]:
    """Return the data as the net takes it, and the net with the shapes that the data gives it."""
    options, own = settings.pick(DataOptions), ModelPorts(net.inputs, net.outputs)
    has_text = any(column.is_text for column in data.train.inputs.values())
    if takes.raw is Raw.PHOTOS:  # The preprocessor resizes photos that come as arrays.
        # It rounds whole pixels after resizing, so bytes stay bytes unless the user scales them.
        scaled = (options.scale, options.input_offset) != (1.0, 0.0)
        are_bytes = all(x.dtype == np.uint8 for x in data.train.inputs.values()) and not scaled
        any_size = Port(takes.inputs[0].name, (None, None, 3), "uint8" if are_bytes else "float32")
        data = preprocessed(
            bind(data, [any_size], net.outputs, options), preprocessor, takes.raw, own
        )
    elif takes.raw and has_text:
        texts = [Port(name, x.shape, "string") for name, x in data.train.inputs.items()]
        bound = bind(data, texts, net.outputs, options)
        data = preprocessed(bound, taking_texts(preprocessor), takes.raw, own)
    else:
        data = bind(data, net.inputs, net.outputs, options)
        data = with_spaces(data, words_by_input(net.graph, net.inputs))
        check_tokens(net, data)
    pairs = zip(net.inputs, data.train.take(slice(1)).inputs, strict=True)
    shaped = (dataclasses.replace(port, example=values.shape[1:]) for port, values in pairs)
    return dataclasses.replace(net, inputs=tuple(shaped)), data


def _task(net: Net, trial: Samples, data: Data, options: TaskOptions) -> tuple[Task, Data]:
    batch = trial.take(slice(None))
    outputs = dict(zip((port.name for port in net.outputs), net.predict(batch.inputs), strict=True))
    if data.train.lengths is None or not all(port.shape[:1] == (None,) for port in net.outputs):
        task, data = infer_task(outputs, data, options)
    else:  # The labels have as many lengths as the texts, so one padded batch stands for them.
        names = (trial.inputs, trial.labels, trial.weights)
        inputs, labels, weights = (
            dict(zip(side, map(Column.of, arrays), strict=True))
            for side, arrays in zip(names, vars(batch).values(), strict=True)
        )
        padded = Samples(inputs, labels, np.arange(len(trial)), weights)
        task = infer_task(outputs, Data(padded, padded, padded), options)[0]
    return task, data


def _usual_metric(model: Any, data: Data) -> str | None:
    """Return what users judge this kind of KerasHub task by, where it isn't the compiled metric."""
    if "CausalLM" in hub_classes(model) and data.train.labels:
        return "perplexity"
    return "cosine" if "TextEmbedder" in hub_classes(model) and not data.train.labels else None


def _trial_samples(net: Net, samples: Samples) -> Samples:
    drawn = samples.draw(64, 0, "task")
    pair = drawn.take(slice(2)).inputs
    taken, given = (
        sum(math.prod(np.shape(x)[1:]) for x in side) for side in (pair, net.predict(pair))
    )
    count = min(max(_TRIAL_INPUT_VALUES // taken, 4), max(_TRIAL_OUTPUT_VALUES // given, 2))
    return drawn.select(slice(count))
