"""The user's model and data become a checked `Subject`."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerf.config import targets
from kerf.config.checks import UserObjects
from kerf.config.settings import Settings
from kerf.core.data import Data
from kerf.core.devices import Devices
from kerf.core.errors import KerfError
from kerf.core.execution import Execution
from kerf.core.user_code import call_function, is_function, objects_in
from kerf.data_sources.binding import bind
from kerf.data_sources.loading import Wanted, load_data
from kerf.data_sources.options import DataOptions
from kerf.data_sources.splits import fingerprints
from kerf.evaluation.chance import warn_near_chance
from kerf.evaluation.inference import TaskOptions, infer_task
from kerf.evaluation.subject import Subject, SubjectOptions
from kerf.nets import builtin
from kerf.nets.keras2.translation import is_keras2, translate
from kerf.nets.loading import load_model
from kerf.nets.net import Net
from kerf.nets.tree import is_graph, layers_by_path
from kerf.recovery.fine_tuning import can_augment
from kerf.targets.deployment import Deployment, TimingOptions
from kerf.targets.registry import restore_model
from kerf.utils.bundles import digest
from kerf.utils.console import Console
from kerf.utils.text import gist, suggestion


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
    data = load_data(source, settings.pick(DataOptions), console, _wanted(model))
    if model is None:
        model = builtin.build(str(settings.model), data.train, settings.seed)
    net, data, outputs = _try_on_data(model, data, settings)
    task_options = settings.pick(TaskOptions, **given.task, original=model, objects=given.objects)
    task, data = infer_task(outputs, data, task_options)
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
    splits = vars(subject.data).values()
    samples = [(len(s), fingerprints(s.draw(256, 0, "digest"), with_labels=True)) for s in splits]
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
            "--model is a .keras, .h5 or .kerf file, module:function, or one of "
            f"{', '.join(builtin.NAMES)}; there is no file {name!r}."
            + ("" if path.suffix else suggestion(name, builtin.NAMES))
        )
    model = restore_model(path, objects, settings.allow_code)
    return load_model(path, objects, settings.allow_code) if model is None else model


def _wanted(model: Any) -> Wanted:
    if model is None or not is_graph(model):
        return Wanted()
    return Wanted([tuple(tensor.shape[1:]) for tensor in model.inputs], len(model.outputs))


def _try_on_data(model: Any, data: Data, settings: Settings) -> tuple[Net, Data, dict[str, Any]]:
    try:
        net = Net.of(model, data.train)
        data = bind(data, net.inputs, net.outputs, settings.pick(DataOptions))
        _check_tokens(net, data)
        columns = data.train.inputs
        shaped = (dataclasses.replace(p, example=columns[p.name].shape) for p in net.inputs)
        net = dataclasses.replace(net, inputs=tuple(shaped))
        values = sum(np.prod(column.shape) for column in columns.values())
        sample = data.train.draw(int(np.clip(400_000 // values, 4, 64)), 0, "task")
        inputs = sample.take(slice(None)).inputs
        outputs = dict(zip((p.name for p in net.outputs), net.predict(inputs), strict=True))
        _check_copy(net.with_model(model), [values[:2] for values in inputs], net)
        return net, data, outputs
    except KerfError:
        raise
    except Exception as error:  # The user's layers may raise anything.
        raise KerfError(
            f"The model fails on this data: {gist(error)}. Check that the data is what the model "
            "was trained on."
        ) from error


def _check_copy(original: Net, inputs: list[Any], copy: Net) -> None:
    """Every figure comes from the copy, so it must be the user's model."""
    for port, theirs, ours in zip(copy.outputs, original(inputs), copy(inputs), strict=True):
        theirs, ours = np.asarray(theirs, np.float64), np.asarray(ours, np.float64)
        if np.abs(ours - theirs).max() > 1e-3 * np.abs(theirs).max():
            raise KerfError(
                f"A copy of the model gives another {port.name!r} than the model itself. Either a "
                "layer is random at inference, or it has state that is neither a weight nor in "
                "its get_config. Make it repeatable, and check that it survives model.save."
            )


def _check_tokens(net: Net, data: Data) -> None:
    """One bad token would otherwise stop the run whenever its batch came up."""
    for index, port in enumerate(net.inputs):
        for step in net.graph.readers.get(index, []) if net.graph else []:
            if not isinstance(step.operation, keras.layers.Embedding):
                continue
            for split in (data.train, data.validation, data.test):
                (low, high, _), size = split.inputs[port.name].extent, step.operation.input_dim
                if low < 0 or high >= size:
                    raise KerfError(
                        f"The embedding {step.path!r} takes tokens from 0 to {size - 1}, and the "
                        f"data's run from {low:g} to {high:g}."
                    )
