"""This module turns the user's model and data into a checked `Subject`."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerf.config import targets
from kerf.config.checks import UserObjects
from kerf.config.settings import Settings
from kerf.core.data import Data, ModelPorts, Samples
from kerf.core.devices import Devices
from kerf.core.errors import KerfError
from kerf.core.execution import Execution
from kerf.core.user_code import call_function, is_function, objects_in
from kerf.data_sources.binding import bind
from kerf.data_sources.loading import load_data
from kerf.data_sources.options import DataOptions
from kerf.data_sources.splits import fingerprints, weight_fingerprints
from kerf.evaluation.chance import warn_near_chance
from kerf.evaluation.inference import TaskOptions, infer_task
from kerf.evaluation.subject import Subject, SubjectOptions
from kerf.nets import builtin
from kerf.nets.checks import check_copy, check_outputs, check_tokens, warn_of_unknown_words
from kerf.nets.keras2.translation import is_keras2, translate
from kerf.nets.loading import load_model
from kerf.nets.net import Net
from kerf.nets.ports import graph_ports
from kerf.nets.tree import is_graph, layers_by_path
from kerf.recovery.fine_tuning import can_augment
from kerf.targets.deployment import Deployment, TimingOptions
from kerf.targets.registry import restore_model
from kerf.utils.arrays import Array
from kerf.utils.bundles import digest
from kerf.utils.console import Console
from kerf.utils.text import gist, suggestion

_TRIAL_INPUT_VALUES = 400_000
_TRIAL_OUTPUT_VALUES = 20_000_000
"""These bound the batch that the task is inferred from: a second's work, and 80 MB of outputs."""


def load_inputs(
    given: UserObjects, settings: Settings, console: Console
) -> tuple[Settings, Subject, Execution]:
    """The settings come back with the default model and dataset filled in."""
    if keras.backend.backend() != "tensorflow":
        raise KerfError("Kerf needs Keras's TensorFlow backend. Set KERAS_BACKEND=tensorflow.")
    devices = Devices.of(given.strategy or settings.strategy)  # A cluster must come before any op.
    if given.model is None:
        settings = dataclasses.replace(settings, model=settings.model or "lenet")
    model = None if settings.model in builtin.NAMES else _own_model(given, settings)
    source = given.data
    if source is None:
        if settings.dataset is None and model is not None:
            raise KerfError("Your own model needs its data: give --dataset, such as a .npz file.")
        settings = dataclasses.replace(settings, dataset=settings.dataset or "digits")
        source = settings.dataset
    if model is not None and settings.train_steps:
        console.warn("--train_steps has no effect: only built-in nets are trained from scratch.")
    data = load_data(source, settings.pick(DataOptions), console, _known_ports(model))
    if model is None:
        model = builtin.build(str(settings.model), data.train, settings.seed)
    net, data, outputs = _try_on_data(model, data, settings, console)
    task_options = settings.pick(TaskOptions, **given.task, original=model, objects=given.objects)
    task, data = infer_task(outputs, data, task_options)
    for note in task.notes:
        console.warn(note)
    subject = Subject(net, net, task, data, settings.pick(SubjectOptions))
    can_augment(net, settings.augment)
    _ = subject.left_alone
    if min(settings.batch_size, len(data.train)) < devices.replicas:
        raise KerfError(f"--batch_size must give each of the {devices.replicas} devices a sample.")
    if settings.model not in builtin.NAMES:
        warn_near_chance(subject, console)
    return settings, subject, Execution(console, devices, given.clock)


def deployment_for(settings: Settings, subject: Subject, execution: Execution) -> Deployment:
    target, options = targets.deployed(settings), settings.pick(TimingOptions)
    return Deployment(target, bool(settings.deploy), subject, options, execution)


def digests(subject: Subject) -> dict[str, str]:
    """These tell whether a resumed run has the same inputs. Some samples stand for the data."""
    samples = []
    for split in vars(subject.data).values():
        drawn = split.draw(256, 0, "digest")
        weights = [weight_fingerprints(drawn)] if split.weights else []
        samples.append((len(split), fingerprints(drawn, with_labels=True), *weights))
    return {"model": subject.net.digest(), "dataset": digest(samples)}


def _own_model(given: UserObjects, settings: Settings) -> Any:
    objects = {**objects_in(settings.custom_objects), **given.objects}
    model = _load(settings, objects) if given.model is None else given.model
    if is_keras2(model):
        model = translate(model, objects)
    if not isinstance(model, keras.Model):
        raise KerfError(
            "The model is a Keras model, a .keras or .h5 path, a module:function that returns a "
            f"model, or a built-in net's name; got {type(model).__module__}.{type(model).__name__}."
        )
    for path, layer in layers_by_path(model).items():
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise KerfError(
                f"{path!r} is stateful, and a served model keeps nothing between calls. Rebuild "
                "it with initial_state as inputs and return_state=True, and copy the weights."
            )
    return model


def _load(settings: Settings, objects: dict[str, Any]) -> Any:
    name = str(settings.model)
    path = Path(name).expanduser()
    if not path.exists() and is_function(name):
        return call_function(name, "--model")
    if not path.exists():
        raise KerfError(
            "--model is a .keras, .h5 or .kerf file, a SavedModel, module:function, or one of "
            f"{', '.join(builtin.NAMES)}; there is no file {name!r}."
            + ("" if path.suffix else suggestion(name, builtin.NAMES))
        )
    model = restore_model(path, objects, settings.allow_code)
    return load_model(path, objects, settings.allow_code) if model is None else model


def _known_ports(model: Any) -> ModelPorts:
    return ModelPorts(*graph_ports(model)) if is_graph(model) else ModelPorts()


def _try_on_data(
    model: Any, data: Data, settings: Settings, console: Console
) -> tuple[Net, Data, dict[str, Any]]:
    try:
        net = Net.of(model, data.train)
        check_outputs(net)
        data = bind(data, net.inputs, net.outputs, settings.pick(DataOptions))
        check_tokens(net, data)
        columns = data.train.inputs
        shaped = (dataclasses.replace(p, example=columns[p.name].shape) for p in net.inputs)
        net = dataclasses.replace(net, inputs=tuple(shaped))
        inputs = _trial_inputs(net, data.train)
        outputs = dict(zip((p.name for p in net.outputs), net.predict(inputs), strict=True))
        check_copy(net.with_model(model), net, [values[:2] for values in inputs])
        warn_of_unknown_words(net, inputs, console)
        return net, data, outputs
    except KerfError:
        raise
    except Exception as error:  # The user's layers may raise anything.
        raise KerfError(
            f"The model fails on this data: {gist(error)}. Check that the data is what the model "
            "was trained on."
        ) from error


def _trial_inputs(net: Net, samples: Samples) -> list[Array]:
    drawn = samples.draw(64, 0, "task")
    pair = drawn.take(slice(2)).inputs
    taken, given = (
        sum(math.prod(np.shape(x)[1:]) for x in side) for side in (pair, net.predict(pair))
    )
    count = min(max(_TRIAL_INPUT_VALUES // taken, 4), max(_TRIAL_OUTPUT_VALUES // given, 2))
    return drawn.take(slice(count)).inputs
