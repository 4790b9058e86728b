"""From whatever the user calls data to three checked splits."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kerf.core.data import Data, Samples
from kerf.core.errors import KerfError
from kerf.data_sources import builtin
from kerf.data_sources.npz import read_npz
from kerf.data_sources.splits import make_splits
from kerf.utils.arrays import Array
from kerf.utils.console import Console
from kerf.utils.text import gist, suggestion

_KEY = re.compile(r"([xy])[_ -]?(train|val|valid|validation|test)(?:[_/](.+))?", re.IGNORECASE)


def load_data(source: Any, data_dir: str | None, console: Console) -> Data:
    """`source` is a built-in set's name, a path, `x`, `(x, y)`, or a dict with a .npz's keys."""
    if isinstance(source, str | os.PathLike):
        arrays: Mapping[str, Any] = _read(os.fspath(source), data_dir)
    elif isinstance(source, tuple) and len(source) == 2:
        arrays = {"x_train": source[0], "y_train": source[1]}
    elif isinstance(source, Mapping):
        arrays = source
    elif hasattr(source, "__array__"):
        arrays = {"x_train": source}
    else:
        raise KerfError(
            "The data is a built-in set's name, a .npz path, an array x, a tuple (x, y), or a "
            f"dict with x_train, y_train and so on; got {type(source).__name__}."
        )
    found = _by_split(arrays, console)
    if "train" not in found:
        raise KerfError(
            f"The data has no x_train; it holds {', '.join(map(str, arrays)) or 'nothing'}. The "
            "names are x_train and, if you have them, y_train, x_val, y_val, x_test and y_test."
        )
    train = found["train"]
    for split, samples in found.items():
        if (set(samples.inputs), set(samples.labels)) != (set(train.inputs), set(train.labels)):
            raise KerfError(
                f"x_{split} and y_{split} don't mirror x_train and y_train. Give every split the "
                "same inputs, and labels for all of them or for none."
            )
    return make_splits(train, found.get("val"), found.get("test"), console)


def _read(name: str, data_dir: str | None) -> dict[str, Array]:
    path = Path(name).expanduser()
    if path.is_file():
        return read_npz(path)
    if (known := name.lower().replace("_", "-").replace("cifar-", "cifar")) in builtin.NAMES:
        return builtin.load_builtin(known, data_dir)
    raise KerfError(
        f"--dataset is a .npz file or one of {', '.join(builtin.NAMES)}; there is no file "
        f"{name!r}.{'' if path.suffix else suggestion(name, builtin.NAMES)}"
    )


def _by_split(arrays: Mapping[str, Any], console: Console) -> dict[str, Samples]:
    columns: dict[str, dict[str, dict[str, Array]]] = {}
    ignored = []
    for key, value in arrays.items():
        match = _KEY.fullmatch(str(key).strip())
        if match is None:
            ignored.append(str(key))
        elif value is not None:
            split = "val" if match[2].lower().startswith("val") else match[2].lower()
            side = columns.setdefault(split, {"x": {}, "y": {}})[match[1].lower()]
            for name, array in _columns(value, match[3] or "").items():
                if name in side:
                    raise KerfError(f"The data holds {key} twice, in two spellings. Keep one.")
                side[name] = _checked(array, f"{key} {name}".strip())
    if ignored and "train" in columns:
        console.warn(f"These arrays of the data are not used: {', '.join(ignored)}.")
    return {split: _samples(split, **sides) for split, sides in columns.items()}


def _columns(value: Any, name: str) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    # Model.fit's rule: a list of arrays is one array for each input.
    if isinstance(value, list | tuple) and value and all(getattr(v, "ndim", 0) for v in value):
        return {str(index): item for index, item in enumerate(value)}
    return {name: value}


def _checked(value: Any, title: str) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise KerfError(f"{title} is not a regular array: {gist(error)}.") from error
    if array.dtype.kind not in "iubf" or array.ndim == 0 or array.size == 0:
        raise KerfError(
            f"{title} must be a numeric array with a row for each sample; got {array.dtype} of "
            f"shape {array.shape}."
        )
    if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
        row = int(np.argwhere(~np.isfinite(array))[0][0])
        raise KerfError(f"{title} holds NaN or infinity in row {row}. Fill or drop such rows.")
    return array


def _samples(split: str, x: dict[str, Array], y: dict[str, Array]) -> Samples:
    if not x:
        raise KerfError(f"The data has y_{split} but no x_{split}.")
    counts = [len(array) for array in (*x.values(), *y.values())]
    if len(set(counts)) > 1:
        raise KerfError(
            f"x_{split} and y_{split} must have one row for each sample; their lengths are "
            f"{', '.join(map(str, counts))}."
        )
    return Samples(x, y, np.arange(counts[0]))
