"""Loads a user's model file without running any code in it."""

import json
import re
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras

from kerf.core.errors import KerfError
from kerf.nets.keras2 import KERAS2_LAYERS
from kerf.utils.text import gist

_BRING = "Bring the file that model.save('model.keras') writes."


def load_model(path: Path) -> Any:
    if path.is_dir():
        raise KerfError(f"{path} is a folder, and Kerf needs the Keras model itself. {_BRING}")
    try:
        config, suffix = _read_config(path)
        if holds_code(config):
            raise KerfError(
                f"{path} has a Lambda layer, and loading one runs the code stored in the file. If "
                "you trust it, load it in Python and pass the model to kerf.compress."
            )
        return _load(path, suffix)
    except KerfError:
        raise
    except Exception as error:  # A damaged file can fail in Keras, h5py, zipfile or json.
        if unknown := unknown_class(error):
            raise KerfError(
                f"{path} uses {unknown!r}, which is not part of Keras. Load the model in "
                "Python, where that is defined, and pass it to kerf.compress."
            ) from error
        raise KerfError(
            f"Can't load {path}; it may be cut off or damaged ({gist(error)}). {_BRING}"
        ) from error


def unknown_class(error: Exception) -> str | None:
    """The name that Keras could not resolve, if that is what the error is about."""
    found = re.search(r"(?:locate \w+|Unknown \w+:|deserialize class) '([^']+)'", str(error))
    return found[1] if found else None


def _read_config(path: Path) -> tuple[Any, str]:
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            if "model_config" not in file.attrs:
                raise KerfError(f"{path} holds weights but no architecture. {_BRING}")
            return json.loads(file.attrs["model_config"]), ".h5"
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json")), ".keras"
    raise KerfError(f"{path} is cut off, or is not a .keras or .h5 model. {_BRING}")


def holds_code(config: Any) -> bool:
    if isinstance(config, dict):
        named = config.get("class_name") in ("Lambda", "__lambda__")
        return named or any(map(holds_code, config.values()))
    return isinstance(config, list) and any(map(holds_code, config))


def _load(path: Path, suffix: str) -> Any:
    if path.suffix == suffix:
        stand_ins = KERAS2_LAYERS if suffix == ".h5" else None
        return keras.saving.load_model(path, stand_ins, compile=False, safe_mode=True)
    # Keras goes by the file's ending, and people rename files.
    with tempfile.TemporaryDirectory() as folder:
        return _load(Path(shutil.copy(path, Path(folder) / f"model{suffix}")), suffix)
