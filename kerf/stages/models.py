"""This module loads the user's model, and opens it where the run needs its inner layers."""

from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from kerf.config import targets
from kerf.config.checks import UserObjects
from kerf.config.settings import Settings
from kerf.core.data import Data, Samples
from kerf.core.errors import KerfError
from kerf.core.user_code import call_function, is_function, objects_in
from kerf.learners.registry import DEFAULT, find_chain
from kerf.nets import builtin
from kerf.nets.decoding import chooses, without_decoder
from kerf.nets.hub.presets import Pretrained, is_preset, load_preset
from kerf.nets.hub.tasks import is_from_hub, preprocessor_of
from kerf.nets.keras2.translation import is_keras2, translate
from kerf.nets.limits import check_size
from kerf.nets.loading import load_model
from kerf.nets.net import Net
from kerf.nets.opening.opener import CannotOpenError, is_closed, opened
from kerf.nets.tree import is_graph, layers_by_path
from kerf.targets.registry import restore_model
from kerf.utils import allocator
from kerf.utils.arrays import Array
from kerf.utils.console import Console
from kerf.utils.files import size_on_disk
from kerf.utils.text import suggestion


def own_model(given: UserObjects, settings: Settings) -> Pretrained:
    objects = {**objects_in(settings.custom_objects), **given.objects}
    if given.model is None and is_preset(str(settings.model)):
        with redirect_stdout(None):  # Some of KerasHub's converters print a line for each weight.
            model, preprocessor = load_preset(str(settings.model), settings.allow_code)
    else:
        model = _load(settings, objects) if given.model is None else given.model
        model = translate(model, objects) if is_keras2(model) else model
        preprocessor = preprocessor_of(model)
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
    check_size(model.count_params() if model.built else 0, model.name)
    return Pretrained(model, preprocessor)


def _load(settings: Settings, objects: dict[str, Any]) -> Any:
    name = str(settings.model)
    path = Path(name).expanduser()
    if not path.exists() and is_function(name):
        return call_function(name, "--model")
    if not path.exists():
        raise KerfError(
            "--model is a .keras, .h5 or .kerf file, a SavedModel, a KerasHub preset (hf://... or "
            f"a folder), module:function, or one of {', '.join(builtin.NAMES)}; there is no file "
            f"{name!r}.{'' if path.suffix else suggestion(name, builtin.NAMES)}"
        )
    allocator.prepare_for(size_on_disk(path))
    model = restore_model(path, objects, settings.allow_code)
    return load_model(path, objects, settings.allow_code) if model is None else model


def wrapped(model: Any, samples: Samples) -> Net:
    """Opening will copy a KerasHub model, some of whose layers can't be rebuilt one by one."""
    return Net.around(model) if is_graph(model) and is_from_hub(model) else Net.of(model, samples)


def opened_if_needed(
    net: Net, preprocessor: Any, inputs: list[Array], settings: Settings, console: Console
) -> Net:
    """Open a KerasHub model always, and another only to change its structure."""
    from_hub = is_from_hub(net.model)
    restructures = settings.inspect or any(
        entry.restructures for entry in find_chain(settings.learner or DEFAULT).values()
    )
    if not (from_hub or (restructures and is_closed(net))):
        return net
    try:
        result = targets.deployed(settings).exporter.opened(net, inputs) or opened(net, inputs)
    except CannotOpenError as error:
        if from_hub:
            raise KerfError(
                f"Kerf can't open {net.model.name!r} into stock layers: {error}. Give a Functional "
                "model of the part that is to be compressed."
            ) from error
        console.warn(f"The model's own layers stay whole, as they can't be opened: {error}.")
        return net
    assert result.origin is not None
    if from_hub:
        return replace(
            result, origin=replace(result.origin, from_hub=True, preprocessor=preprocessor)
        )
    return net if _layer_steps(result) == _layer_steps(net) else result


def decoder_apart(net: Net, data: Data, inputs: list[Array]) -> tuple[Net, Data]:
    """Labels are for the decoded outputs, so they are then left to an evaluation function."""
    if not chooses(net.traced):
        return net, data
    heads = without_decoder(net, data.train.labels) if net.graph else None
    if heads is None and net.origin is None and is_closed(net):
        with suppress(CannotOpenError):
            heads = without_decoder(opened(net, inputs), data.train.labels)
    return (net, data) if heads is None else (heads, data.unlabelled())


def _layer_steps(net: Net) -> set[str]:
    steps = net.graph.steps if net.graph else []
    return {step.path for step in steps if isinstance(step.operation, keras.Layer)}
