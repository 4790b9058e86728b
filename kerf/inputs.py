"""From the user's model and data to a checked `Job`."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerf.core.data import Data
from kerf.core.errors import KerfError
from kerf.core.settings import Settings
from kerf.core.task_inference import infer_task
from kerf.data_sources.binding import bind
from kerf.data_sources.loading import load_data
from kerf.exporters.packed.container import is_packed
from kerf.exporters.packed.model import load as load_packed
from kerf.learners.job import Job
from kerf.learners.recovery import can_augment
from kerf.nets import builtin
from kerf.nets.loading import load_model
from kerf.nets.net import Net
from kerf.utils.console import Console
from kerf.utils.text import gist, suggestion


def is_builtin(settings: Settings) -> bool:
    return settings.model in builtin.NAMES


def make_job(model: Any, source: Any, settings: Settings, console: Console) -> Job:
    """`model` and `source` are the objects passed in Python, or None to go by the settings."""
    if keras.backend.backend() != "tensorflow":
        raise KerfError("Kerf needs Keras's TensorFlow backend. Set KERAS_BACKEND=tensorflow.")
    if model is None:
        settings = dataclasses.replace(settings, model=settings.model or "lenet")
        model = None if is_builtin(settings) else _load(str(settings.model))
    elif not isinstance(model, keras.Model):
        raise KerfError(
            "The model is a Keras 3 model, a .keras or .h5 path, or a built-in net's name; got "
            f"{type(model).__module__}.{type(model).__name__}."
        )
    if source is None:
        if settings.dataset is None and model is not None:
            raise KerfError("Your own model needs its data: give --dataset, such as a .npz file.")
        settings = dataclasses.replace(settings, dataset=settings.dataset or "digits")
        source = settings.dataset
    if model is not None and settings.train_steps:
        console.warn("--train_steps has no effect: only built-in nets are trained from scratch.")
    data = load_data(source, settings.data_dir, console)
    if model is None:
        model = builtin.build(str(settings.model), data.train, settings.seed)
    net, data, outputs = _try_on_data(model, data, settings)
    task, data = infer_task(outputs, data, settings)
    job = Job(net, task, data, settings, console)
    can_augment(job)
    _ = job.left_alone
    return job


def _load(name: str) -> Any:
    path = Path(name).expanduser()
    if not path.exists():
        raise KerfError(
            f"--model is a .keras, .h5 or .kerf file, or one of {', '.join(builtin.NAMES)}; there "
            f"is no file {name!r}.{'' if path.suffix else suggestion(name, builtin.NAMES)}"
        )
    return load_packed(path) if is_packed(path) else load_model(path)


def _try_on_data(model: Any, data: Data, settings: Settings) -> tuple[Net, Data, list[Any]]:
    try:
        net = Net.of(model, data.train)
        data = bind(data, net.inputs, net.outputs, settings)
        _check_tokens(net, data)
        values = sum(np.prod(array.shape[1:]) for array in data.train.inputs.values())
        sample = data.train.draw(int(np.clip(400_000 // values, 4, 64)), 0, "task")
        inputs = sample.take(slice(None)).inputs
        outputs = net.predict(inputs)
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
                tokens, size = split.inputs[port.name], step.operation.input_dim
                if tokens.min() < 0 or tokens.max() >= size:
                    raise KerfError(
                        f"The embedding {step.path!r} takes tokens from 0 to {size - 1}, and the "
                        f"data's run from {tokens.min():g} to {tokens.max():g}."
                    )
