"""A KerasHub task is a model with a preprocessor. This module never imports KerasHub itself."""

from pathlib import Path
from typing import Any

import keras

from kerf.core.data import TEXT, ModelPorts, Port, Raw
from kerf.nets.internals import shared_objects
from kerf.nets.rewrite import custom_objects, transfer
from kerf.nets.tree import layers_by_path
from kerf.utils.arrays import Array

PREPROCESSOR = "preprocessor.keras"


def hub_classes(thing: Any) -> set[str]:
    """Return the names of the KerasHub classes that this is an instance of."""
    return {cls.__name__ for cls in type(thing).__mro__ if cls.__module__.startswith("keras_hub.")}


def is_from_hub(model: Any) -> bool:
    return any(map(hub_classes, layers_by_path(model).values()))


def preprocessor_of(model: Any) -> Any:
    return model.preprocessor if "Task" in hub_classes(model) else None


def raw_ports(preprocessor: Any, ports: ModelPorts) -> ModelPorts:
    """Return the ports that the data must fit, for a model that has this preprocessor."""
    if converter := getattr(preprocessor, "image_converter", None):
        shape = (*(converter.image_size or (None, None)), 3)
        return ModelPorts((Port("images", shape, "float32"),), ports.outputs, Raw.PHOTOS)
    if getattr(preprocessor, "tokenizer", None):
        raw = Raw.PROSE if "CausalLMPreprocessor" in hub_classes(preprocessor) else Raw.TEXTS
        return ModelPorts((TEXT,), ports.outputs, raw)
    return ports


def taking_texts(preprocessor: Any) -> Any:
    """Gemma 3's preprocessor takes prompts and responses, and only responses are predicted."""
    if "Gemma3CausalLMPreprocessor" not in hub_classes(preprocessor):
        return preprocessor
    return lambda texts: preprocessor({"prompts": [""] * len(texts), "responses": texts})


def with_weights(model: Any, changed: dict[str, Array]) -> Any:
    """Return a copy in the model's own class, with the same preprocessor and these weights."""
    with keras.saving.custom_object_scope(custom_objects(model)), shared_objects():
        config = model.get_config()
        if preprocessor := preprocessor_of(model):
            config["preprocessor"] = preprocessor  # Its config lacks the vocabulary.
        copy = type(model).from_config(config)
    transfer(model, copy, changed)
    return copy


def save_preprocessor(preprocessor: Any, folder: Path) -> None:
    if isinstance(preprocessor, keras.Layer):
        keras.saving.save_model(preprocessor, folder / PREPROCESSOR)
