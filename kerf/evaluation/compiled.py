"""A compiled model's losses and metrics are read from the model, or from its file."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import keras

from kerf.nets.configs import code_in
from kerf.nets.internals import compile_arguments

_MODULES = {
    "loss": keras.losses,
    "loss_weights": None,
    "metrics": keras.metrics,
    "weighted_metrics": keras.metrics,
}


def compiled_task(
    model: Any, path: str | None, objects: Mapping[str, Any], allow_code: bool
) -> dict[str, Any]:
    """Return those arguments of `compile` that describe the task."""
    if given := compile_arguments(model):
        return {key: given.get(key) for key in _MODULES}
    stored = _stored(Path(path).expanduser()) if path else {}
    return {
        key: _restored(stored.get(key), module, objects, allow_code)
        for key, module in _MODULES.items()
    }


def _stored(path: Path) -> dict[str, Any]:
    """Models are loaded uncompiled, so that a loss which is missing here doesn't stop that."""
    if not path.is_file():
        return {}
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            return json.loads(file.attrs.get("training_config", "{}"))
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json")).get("compile_config") or {}
    return {}


def _restored(config: Any, module: Any, objects: Mapping[str, Any], allow_code: bool) -> Any:
    """Import nothing that the file names. What can't be restored stays a name, to fail later."""
    if isinstance(config, list):
        return [_restored(item, module, objects, allow_code) for item in config]
    if not isinstance(config, dict):
        return config
    if "class_name" not in config:
        return {key: _restored(item, module, objects, allow_code) for key, item in config.items()}
    kind = str(config["class_name"])
    inner: Any = config.get("config")
    if kind == "__tuple__":
        items = config.get("items") or (inner["value"] if isinstance(inner, dict) else inner)
        return _restored(items, module, objects, allow_code)
    if kind == "MeanMetricWrapper" and isinstance(inner, dict) and isinstance(inner.get("fn"), str):
        # Keras 2 stores each function so, and `accuracy` under the name of the one that it chose.
        chosen = inner.get("name") in ("accuracy", "acc") and "categorical" in inner["fn"]
        return "accuracy" if chosen else inner["fn"]
    name = str(inner) if kind == "function" else kind
    found: Any = objects.get(name.rpartition(">")[2]) or keras.saving.get_registered_object(
        name if kind == "function" else config.get("registered_name") or name
    )
    origin = str(config.get("module") or keras.__name__)
    if not found and origin.startswith((keras.__name__, "tf_keras", "builtins")):
        found = getattr(module, name, None)
    if kind == "function":
        return found or name
    if code_in(config) and not allow_code:
        return f"{name} with a lambda"
    try:
        with keras.saving.custom_object_scope(dict(objects)):
            return found.from_config({k: v for k, v in inner.items() if k != "reduction"})
    except Exception:  # The class may be missing, of another version, or the user's own.
        return name if found else f"{origin}.{name}"
