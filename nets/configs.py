"""This module looks through a model file's configuration before Keras acts on it."""

import inspect
import re
from collections.abc import Collection, Iterator
from typing import Any

import keras

_CODE = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "TensorFlowOpLayer")
_STOCK_MODULES = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|initializers|regularizers|constraints|activations|engine"
    r"|models|mixed_precision)\b.*)?|tensorflow_model_optimization\..*"
)


def entries(config: Any) -> Iterator[dict[str, Any]]:
    """Yield every dict at any depth."""
    if isinstance(config, dict):
        yield config
        config = list(config.values())
    for item in config if isinstance(config, list) else ():
        yield from entries(item)


def code_in(config: Any) -> str | None:
    """Return the kind of a layer that would run code or a graph stored with the file."""
    kinds = (entry.get("class_name") for entry in entries(config))
    return next(
        (str(kind).replace("__lambda__", "lambda") for kind in kinds if kind in _CODE), None
    )


def foreign_name(config: Any, known: Collection[str]) -> str | None:
    """Return a class or function that Keras 2 would import from wherever the file says."""
    # Kerf doesn't compile the outer model, but Keras does compile nested ones.
    for entry in entries({**config, "compile_config": None}):
        module, name = entry.get("module"), entry.get("class_name")
        if name == "function":
            name = entry.get("config")
            if isinstance(name, str) and hasattr(keras.activations, name):
                continue
        if module and str(name) not in known and not _STOCK_MODULES.fullmatch(str(module)):
            return str(name)
    return None


def drop_unused_arguments(config: Any) -> None:
    """Drop the arguments that only a later Keras knows, where they are turned off."""
    for entry in entries(config):
        module = getattr(keras, str(entry.get("module")).removeprefix("keras."), None)
        cls, given = getattr(module, str(entry.get("class_name")), None), entry.get("config")
        if module in (keras.layers, keras.initializers) and inspect.isclass(cls) and given:
            unknown = set(given) - arguments_of(cls)
            off = [key for key in unknown if given[key] is None or given[key] is False]
            for key in unknown:
                if any(key == name or key.startswith(f"{name}_") for name in off):
                    del given[key]


def arguments_of(cls: type) -> set[str]:
    makers = [vars(each)["__init__"] for each in cls.__mro__ if "__init__" in vars(each)]
    return {name for maker in makers for name in inspect.signature(maker).parameters}


def unknown_class(error: Exception) -> str | None:
    """Return the name that Keras could not resolve, if that is what the error is about."""
    found = re.search(r"(?:locate \w+|Unknown [\w ]+:|deserialize class) '([^']+)'", str(error))
    return found[1] if found else None
