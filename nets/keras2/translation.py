"""This module rebuilds a Keras 2 model with Keras 3's layers, and checks that the two agree."""

import inspect
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerf.core.errors import KerfError
from kerf.nets.configs import arguments_of
from kerf.nets.internals import is_keras2_graph, keras2_ends, nodes_of
from kerf.nets.keras2.operations import OPERATION_LAYERS, OPERATIONS
from kerf.nets.keras2.wrappers import is_fake_quantizer, unwrapped, weights_of
from kerf.nets.vocabularies import LOOKUPS
from kerf.utils.text import gist

REBUILD = "Rebuild the model in Keras 3, copy its weights with set_weights, and save it again."
HARD_SIGMOID = f"Keras 3's hard_sigmoid has another slope than Keras 2's. {REBUILD}"
_INNER = ("layer", "backward_layer", "cell", "cells")
_WITH_VOCABULARY = (*LOOKUPS, keras.layers.TextVectorization)
_RENAMED = {("LeakyReLU", "alpha"): "negative_slope", ("ThresholdedReLU", "theta"): "threshold"}


def is_keras2(model: Any) -> bool:
    return any(cls.__module__.startswith("tf_keras.") for cls in type(model).__mro__)


def translate(model: Any, objects: Mapping[str, Any]) -> Any:
    """Rebuild the model without tfmot's wrappers. `objects` are the user's own, for Keras 3."""
    translator = _Translator(objects)
    result = translator.model(model)
    # A quantization-aware model rounds as it computes, which its float weights alone don't.
    if not any(map(is_fake_quantizer, model.submodules)):
        _verify(model, result)
    return result


class _Translator:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = dict(objects)
        self._made: dict[int, Any] = {}

    def model(self, old: Any) -> Any:
        if not is_keras2_graph(old):
            raise KerfError(f"{old.name!r} is a Keras 2 model with no graph to read. {REBUILD}")
        values = {
            id(x): keras.Input(tuple(x.shape[1:]), dtype=x.dtype.name, name=_name(x.node.layer))
            for x in old.inputs
        }

        def swap(structure: Any) -> Any:
            return tf.nest.map_structure(lambda item: values.get(id(item), item), structure)

        for node in nodes_of(old):
            try:
                made = self._call(node, *swap((node.call_args, node.call_kwargs)))
            except KerfError:
                raise
            except Exception as error:  # Each layer has errors of its own.
                raise KerfError(
                    f"The Keras 2 layer {node.layer.name!r} has no match in Keras 3 "
                    f"({gist(error)}). {REBUILD}"
                ) from error
            outputs = map(id, tf.nest.flatten(node.outputs))
            values.update(zip(outputs, keras.tree.flatten(made), strict=True))
        ends = swap(keras2_ends(old))
        return keras.Model(*ends, name=_name(old))

    def _call(self, node: Any, args: Any, kwargs: Any) -> Any:
        wrapper, old = node.layer, unwrapped(node.layer)
        if old is None:
            return args[0]
        if type(old).__name__ in OPERATION_LAYERS:
            kwargs = {key: v for key, v in kwargs.items() if key != "name" and v is not None}
            return OPERATIONS[known_operation(old.symbol)](*args, **kwargs)
        if id(old) in self._made:
            return self._made[id(old)](*args, **kwargs)
        nested = any(cls.__name__ == "Model" for cls in type(old).__mro__)
        new = self._made[id(old)] = self.model(old) if nested else self._layer(old, node)
        made = new(*args, **kwargs)
        if not nested:
            _fill(new, wrapper, old)
        return made

    def _layer(self, old: Any, node: Any) -> Any:
        kind = type(old).__name__
        if kind == "Lambda":
            shape = tuple(node.outputs.shape[1:])
            return keras.layers.Lambda(old.function, shape, None, old.arguments, name=_name(old))
        stock = type(old).__module__.startswith("tf_keras.")
        cls = getattr(keras.layers, kind.replace("Thresholded", ""), None) if stock else None
        cls = cls or self._objects.get(kind)
        if not (inspect.isclass(cls) and issubclass(cls, keras.Layer)):
            raise KerfError(
                f"{old.name!r} is a {kind} of Keras 2. Write that class for Keras 3, and give it "
                "in --custom_objects."
            )
        config = {_RENAMED.get((kind, key), key): v for key, v in old.get_config().items()}
        for key, value in config.items():
            if key in _INNER:
                inner = getattr(old, key)
                config[key] = tf.nest.map_structure(lambda x: self._layer(x, node), inner)
            elif key.endswith("activation"):
                config[key] = self._activation(getattr(old, key, value))
        if kind == "BatchNormalization":
            (config["axis"],) = tf.nest.flatten(config["axis"])
        # What Keras 3 doesn't take had no effect, or else the comparison of outputs fails.
        taken = arguments_of(cls)
        kept = {
            key: value
            for key, value in config.items()
            if key in taken and not key.endswith("_initializer")
        }
        if issubclass(cls, _WITH_VOCABULARY):
            kept = {key: v for key, v in kept.items() if key not in ("dtype", "vocabulary_dtype")}
            return cls(**{**kept, **_vocabulary(old), "name": _name(old)})
        return cls(**{**kept, "name": _name(old), "dtype": old.dtype_policy.name})

    def _activation(self, function: Any) -> Any:
        function = getattr(function, "activation", function)  # tfmot's wrapper
        name = getattr(function, "__name__", None)
        if name == "hard_sigmoid":
            raise KerfError(HARD_SIGMOID)
        return self._objects.get(name, name) if name else None


def known_operation(symbol: str) -> str:
    if symbol not in OPERATIONS:
        raise KerfError(
            f"The Keras 2 model calls tf.{symbol}, which Kerf can't translate. {REBUILD}"
        )
    return symbol


def _name(layer: Any) -> str:
    return layer.name.replace("/", "_")


def _vocabulary(old: Any) -> dict[str, Any]:
    """Return the arguments that give a lookup layer this one's vocabulary, adapted or not."""
    if old.get_config()["output_mode"] == "tf_idf":
        raise KerfError(f"Kerf can't carry over the tf_idf weights of {old.name!r}. {REBUILD}")
    return {"vocabulary": np.asarray(old.get_vocabulary()).tolist()}


def _fill(new: Any, wrapper: Any, old: Any) -> None:
    if isinstance(new, _WITH_VOCABULARY):
        return
    new.trainable = old.trainable
    new.set_weights(weights_of(wrapper, [weight.name for weight in new.weights]))
    if isinstance(new, keras.layers.Normalization):
        new.finalize_state()


def _verify(old: Any, new: Any) -> None:
    rng = np.random.default_rng(0)
    lookups = (layer for layer in old.submodules if type(layer).__name__ == "StringLookup")
    words = ["word", *(word for layer in lookups for word in layer.get_vocabulary()[-3:])]

    def sample(tensor: Any) -> Any:
        shape = (2, *(size or 32 for size in tensor.shape[1:]))
        if tensor.dtype == tf.string:
            return tf.constant(rng.choice(words, shape).tolist())
        return tf.constant(rng.uniform(0, 2, shape).astype(tensor.dtype.as_numpy_dtype))

    inputs = tf.nest.map_structure(sample, keras2_ends(old)[0])
    half = any("16" in layer.compute_dtype for layer in old.layers)
    # A BatchNorm that is wired with training=True updates its statistics in every pass.
    states = [(x, x.numpy()) for x in old.non_trainable_weights if isinstance(x, tf.Variable)]
    with keras.StatelessScope():
        pairs = [tf.nest.flatten(model(inputs, training=False)) for model in (old, new)]
    for weight, value in states:
        weight.assign(value)
    for theirs, ours in zip(*pairs, strict=True):
        theirs, ours = np.asarray(theirs, np.float64), np.asarray(ours, np.float64)
        if np.abs(ours - theirs).max() > (5e-2 if half else 1e-3) * np.abs(theirs).max():
            raise KerfError(f"In Keras 3 this Keras 2 model gives other outputs. {REBUILD}")
