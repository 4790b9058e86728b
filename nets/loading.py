"""This module loads a user's model file, and runs no code in it unless that is allowed."""

import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import keras

from kerf.core.errors import KerfError
from kerf.nets.configs import code_in, entries, foreign_name, unknown_class
from kerf.nets.hub.presets import keras_hub
from kerf.nets.keras2 import saved_model
from kerf.nets.keras2.operations import OPERATION_LAYERS
from kerf.nets.keras2.packages import require_keras2
from kerf.nets.keras2.stand_ins import KERAS2_LAYERS
from kerf.nets.keras2.translation import HARD_SIGMOID, known_operation, translate
from kerf.nets.keras2.wrappers import tfmot_classes
from kerf.utils.text import gist

_BRING = "Bring the file that model.save('model.keras') writes."
_SERVED = " To keep how its clients call it, give it as --signatures too."
_ONLY_WEIGHTS = (
    "holds weights but no architecture. Build the model and load them, then save it with "
    "model.save('model.keras'), or give the function that does so as --model module:function."
)


class _File(NamedTuple):
    config: Any
    suffix: str
    version: str
    """This is the version of the Keras that wrote the file."""

    @property
    def from_keras2(self) -> bool:
        return self.version.startswith("2")

    @property
    def is_newer(self) -> bool:
        ours, theirs = (
            [*map(int, re.findall(r"\d+", v)[:2])] for v in (keras.__version__, self.version)
        )
        return theirs > ours


def load_model(
    path: Path, objects: Mapping[str, Any] | None = None, allow_code: bool = False
) -> Any:
    if not (folder := saved_model.find(path)):
        _refuse_other_formats(path)
    try:
        file = _read_saved_model(folder) if folder else _read(path)
        if (kind := code_in(file.config)) and not allow_code:
            raise KerfError(
                f"{path} has a {kind} layer, and loading one runs code that comes with the file. "
                "If you trust it, pass --allow_code."
            )
        if any(str(x.get("module")).startswith("keras_hub.") for x in entries(file.config)):
            keras_hub()
        if folder:
            return _load_saved_model(folder, file, dict(objects or {}), allow_code)
        with _named(path, file.suffix) as named:
            return _load(named, file, dict(objects or {}), allow_code)
    except KerfError:
        raise
    except Exception as error:  # A damaged file can fail in Keras, h5py, zipfile or json.
        if unknown := unknown_class(error):
            raise _unknown(path, unknown) from error
        raise KerfError(
            f"Can't load {path}; it may be cut off or damaged ({gist(error)}). {_BRING}"
        ) from error


def _unknown(path: Path, name: str) -> KerfError:
    return KerfError(
        f"{path} uses {name!r}, which is not part of Keras. Give the module that defines it as "
        "--custom_objects."
    )


def _refuse_other_formats(path: Path) -> None:
    if path.is_dir():
        raise KerfError(f"{path} is a folder, and Kerf needs the Keras model itself. {_BRING}")
    if path.suffix == ".index" or ".data-0" in path.name:
        raise KerfError(f"{path} {_ONLY_WEIGHTS}")
    with path.open("rb") as file:
        if file.read(8)[4:] == b"TFL3":
            raise KerfError(
                f"{path} is a LiteRT file, which can't be trained or converted back. Kerf needs "
                f"the Keras model that it was made from. {_BRING}"
            )


def _read_saved_model(folder: Path) -> _File:
    if (config := saved_model.architecture(folder)) is None:
        raise KerfError(
            f"{folder} is a SavedModel that has a graph but no layers. {_BRING}{_SERVED}"
        )
    return _File(config, "", "2")


def _read(path: Path) -> _File:
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            if "model_config" not in file.attrs:
                raise KerfError(f"{path} {_ONLY_WEIGHTS}")
            version = file.attrs.get("keras_version", "")
            version = version.decode() if isinstance(version, bytes) else version
            return _File(json.loads(file.attrs["model_config"]), ".h5", version)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            version = json.loads(archive.read("metadata.json"))["keras_version"]
            return _File(json.loads(archive.read("config.json")), ".keras", version)
    raise KerfError(f"{path} is cut off, or is not a .keras or .h5 model. {_BRING}")


@contextmanager
def _named(path: Path, suffix: str) -> Iterator[Path]:
    """Yield the file under this suffix, since Keras goes by that and people rename files."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / f"model{suffix}"
        yield path if path.suffix == suffix else Path(shutil.copy(path, copy))


def _load(path: Path, file: _File, objects: dict[str, Any], allow_code: bool) -> Any:
    if file.from_keras2:
        _check_keras2(file.config, objects)
    stand_ins = KERAS2_LAYERS if file.suffix == ".h5" else {}
    # Keras 3 builds a Keras 2 Lambda without complaint, but from the wrong globals.
    if not (file.from_keras2 and code_in(file.config)) or objects:
        try:
            return keras.saving.load_model(
                path, {**stand_ins, **objects}, compile=False, safe_mode=not allow_code
            )
        except Exception as error:
            if file.is_newer and not unknown_class(error):
                raise KerfError(
                    f"The model was saved by Keras {file.version}, and Keras {keras.__version__} "
                    "can't load it. Upgrade Keras."
                ) from error
            if not file.from_keras2:
                raise
    if not allow_code and (name := foreign_name(file.config, objects)):
        raise _unknown(path, name)
    require_keras2(path)
    import tf_keras

    with tfmot_classes():
        old = tf_keras.models.load_model(
            str(path), objects, compile=False, safe_mode=not allow_code
        )
    return translate(old, objects)


def _load_saved_model(folder: Path, file: _File, objects: dict[str, Any], allow_code: bool) -> Any:
    _check_keras2(file.config, objects)
    if not allow_code and (name := foreign_name(file.config, objects)):
        raise _unknown(folder, name)
    require_keras2(folder)
    with tfmot_classes():
        old = saved_model.load(folder, file.config, objects, allow_code)
    return translate(old, objects)


def _check_keras2(config: Any, objects: Mapping[str, Any]) -> None:
    for entry in entries(config):
        if "hard_sigmoid" in entry.values() and "hard_sigmoid" not in objects:
            raise KerfError(HARD_SIGMOID)
        # Loading such a layer calls the function that it names, which may be any.
        if entry.get("class_name") in OPERATION_LAYERS:
            known_operation(entry["config"]["function"])
