"""A Keras model into a packed file, and out of it."""

import copy
import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerf.core.data import Port
from kerf.core.errors import ExportError, KerfError
from kerf.core.quantized import Quantized
from kerf.evaluation.task import Predict
from kerf.nets.configs import code_in, drop_unused_arguments, unknown_class
from kerf.nets.internals import shared_objects
from kerf.nets.net import Net
from kerf.nets.rewrite import custom_objects as objects_of
from kerf.nets.tree import is_graph, layers_by_path, weights_as_named
from kerf.nets.vocabularies import restore_vocabularies, vocabularies
from kerf.targets.exporter import Exporter, ExportNotes
from kerf.targets.packed import Packed, container
from kerf.targets.packed.tensors import DTYPES
from kerf.utils.text import gist


class PackedExporter(Exporter):
    def write(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        weights = {name: np.asarray(weight.numpy()) for name, weight in net.weights.items()}
        for name, weight in weights.items():
            if weight.dtype.name not in DTYPES:
                raise ExportError(f"the weight {name!r} is of type {weight.dtype}")
        with shared_objects():
            config = keras.saving.serialize_keras_object(net.model)
        config.pop("compile_config", None)
        about: dict[str, Any] = {"model": config}
        if not is_graph(net.model):
            inputs = [[list(port.zeros().shape[1:]), port.dtype] for port in net.inputs]
            about["call"] = {"structure": net.structure, "inputs": inputs}
        about["vocabularies"] = vocabularies(net.model)
        container.write(path, about, weights, quantized.weights)
        return ExportNotes()

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        # Any code in this file came from the model that is already running in this process.
        model = load(path, custom_objects=objects_of(net.model), allow_code=True, max_memory=2**62)
        return net.with_model(model).predict

    def restore(self, path: Path, objects: Mapping[str, Any], allow_code: bool) -> Any:
        own = container.is_packed(path)
        return load(path, custom_objects=objects, allow_code=allow_code) if own else None


EXPORTER = PackedExporter


def load(
    path: str | os.PathLike[str],
    *,
    custom_objects: Mapping[str, Any] | None = None,
    allow_code: bool = False,
    max_memory: int = container.MOST_BYTES,
) -> Any:
    """Read a model.kerf. The weights are those that were exported, bit for bit.

    Args:
        path: The file, or the run folder that holds it.
        custom_objects: Your own layer classes and functions by name, as for Keras.
        allow_code: Whether to load Lambda layers, which runs code that is stored in the file.
        max_memory: The most bytes that the weights may take. A small file can describe any size.

    Returns:
        A plain Keras model, not compiled.

    Raises:
        KerfError: The file is damaged, too large, from a later Kerf, or needs one of the above.
    """
    path = Path(path).expanduser()
    path = path / Packed.filename if path.is_dir() else path
    manifest, weights = container.read(path, max_memory)
    try:
        if (kind := code_in(manifest["model"])) and not allow_code:
            raise KerfError(
                f"{path} has a {kind} layer, and loading one runs code that comes with the file. "
                "If you trust it, pass --allow_code, or allow_code=True to kerf.load."
            )
        objects, shapes = dict(custom_objects or {}), {n: w.shape for n, w in weights.items()}
        # Keras keeps its list of weights still to be made per thread, so they end with this one.
        with ThreadPoolExecutor(1) as pool:
            planned = pool.submit(_planned_shapes, manifest, objects, allow_code, shapes).result()
        if any(shapes.get(name) != shape for name, shape in planned.items()):
            raise ValueError("its weights don't fit its architecture")
        return _filled(_built(manifest, objects, allow_code), weights)
    except KerfError:
        raise
    except Exception as error:  # Keras's layers may raise anything.
        if unknown := unknown_class(error):
            raise KerfError(
                f"{path} uses {unknown!r}, which is not part of Keras. Give it in "
                "--custom_objects, or to kerf.load in custom_objects."
            ) from error
        raise container.damaged(path, gist(error)) from error


def _configured(manifest: Mapping[str, Any], objects: dict[str, Any], allow_code: bool) -> Any:
    if not isinstance(manifest["model"], dict):
        raise ValueError("it holds no model")
    config = copy.deepcopy(manifest["model"])  # Keras empties the one that it is given.
    drop_unused_arguments(config)
    with shared_objects():
        model = keras.saving.deserialize_keras_object(config, objects, not allow_code)
    if not isinstance(model, keras.Model):
        raise ValueError("it holds no model")
    return model


def _planned_shapes(
    manifest: Mapping[str, Any], objects: dict[str, Any], allow_code: bool, names: Collection[str]
) -> dict[str, tuple[int, ...]]:
    """The shapes that the architecture asks for, with no memory taken for them."""
    try:
        with keras.StatelessScope(initialize_variables=False):
            model = _configured(manifest, objects, allow_code)
    except ValueError as error:
        if "stateless scope" in str(error):  # A layer made a weight from an array of its own.
            return {}
        raise
    return {name: tuple(weight.shape) for name, weight in weights_as_named(model, names).items()}


def _built(manifest: Mapping[str, Any], objects: dict[str, Any], allow_code: bool) -> Any:
    model = _configured(manifest, objects, allow_code)
    restore_vocabularies(model, manifest["vocabularies"])
    if call := manifest.get("call"):
        # A subclassed model may make its weights only when it is first called.
        inputs = [Port("", tuple(shape), dtype).zeros() for shape, dtype in call["inputs"]]
        inputs = list(map(tf.convert_to_tensor, inputs))
        model(keras.tree.map_structure(inputs.__getitem__, call["structure"]), training=False)
    return model


def _filled(model: Any, weights: Mapping[str, Any]) -> Any:
    variables = weights_as_named(model, weights)
    if set(variables) != set(weights):
        raise ValueError("its weights don't fit its architecture")
    for name, variable in variables.items():
        variable.assign(weights[name])
    for layer in layers_by_path(model).values():
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # It computes with copies of its weights.
    return model
