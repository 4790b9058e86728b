"""This module turns any data source that a user may give into three checked splits."""

import dataclasses
import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kerf.core.column import Column
from kerf.core.data import Data, Samples
from kerf.core.errors import KerfError
from kerf.core.user_code import call_function, is_function
from kerf.data_sources import builtin
from kerf.data_sources.classes import listed_names, number_classes
from kerf.data_sources.images import read_images
from kerf.data_sources.npz import read_npz
from kerf.data_sources.options import DataOptions
from kerf.data_sources.splits import in_fixed_order, make_splits, split_named
from kerf.data_sources.streams import Shapes, is_stream, named_parts, read_stream
from kerf.utils.console import Console
from kerf.utils.text import gist, suggestion

_KEY = re.compile(r"([xy])[_ -]?([a-z]+)(?:[_/](.+))?", re.IGNORECASE)


class Wanted(NamedTuple):
    """This is what is known of the model, for the sources that can't be read without it."""

    shapes: Shapes = ()
    outputs: int = 1


def load_data(
    source: Any, options: DataOptions, console: Console, wanted: Wanted | None = None
) -> Data:
    wanted = wanted or Wanted()
    options = dataclasses.replace(options, class_names=listed_names(options.class_names))
    is_table = False
    if isinstance(source, str | os.PathLike):
        is_table = _is_table(Path(source).expanduser())
        source = _read(os.fspath(source), options, wanted, console)
    if options.label_column and not is_table:
        console.warn("--label_column has no effect: it is for a .csv file.")
    arrays, streamed = _as_arrays(source, wanted, console)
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
    found = number_classes(found, options.class_names, console)
    found |= {split: in_fixed_order(found[split]) for split in streamed}
    return make_splits(found["train"], found.get("val"), found.get("test"), console)


def _is_table(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() != ".npz" and not zipfile.is_zipfile(path)


def _read(name: str, options: DataOptions, wanted: Wanted, console: Console) -> Any:
    path = Path(name).expanduser()
    known = name.lower().replace("_", "-").replace("cifar-", "cifar")
    if path.suffix.lower() in (".xls", ".xlsx", ".ods", ".parquet", ".npy", ".gz", ".zip", ".json"):
        raise KerfError(f"Kerf doesn't read {path.suffix} files. Save {path} as .csv or .npz.")
    if _is_table(path):
        from kerf.data_sources.tables import read_table  # It imports pandas, which is slow.

        return read_table(path, options, wanted.outputs, console)
    if path.is_file():
        return read_npz(path)
    if known in builtin.NAMES:
        return builtin.load_builtin(known, options.data_dir)
    if path.is_dir():
        return read_images(path, wanted.shapes, console)
    if is_function(name):
        return call_function(name, "--dataset")
    raise KerfError(
        "--dataset is a .npz or .csv file, a folder of images, module:function, or one of "
        f"{', '.join(builtin.NAMES)}; there is no file {name!r}."
        + ("" if path.suffix else suggestion(name, builtin.NAMES))
    )


def _as_arrays(source: Any, wanted: Wanted, console: Console) -> tuple[dict[str, Any], list[str]]:
    """Return the data under a .npz file's keys, and the splits that were streams."""
    if is_stream(source):
        source = {"train": source}
    elif _is_pair(source) and any(map(is_stream, source)):
        raise KerfError("Say which dataset is which: give {'train': ..., 'val': ..., 'test': ...}.")
    elif _is_pair(source) and all(map(_is_pair, source)) and len(source[0][0]) != len(source[1][0]):
        source = dict(zip(("train", "test"), source, strict=True))  # As keras.datasets gives them.
    elif _is_pair(source) or hasattr(source, "__array__"):
        source = {"train": source}
    if not isinstance(source, Mapping):
        raise KerfError(
            "The data is a path, a built-in set's name, an array x, a tuple (x, y), a "
            "tf.data.Dataset, a keras.utils.PyDataset, or a dict of these by split; got "
            f"{type(source).__name__}."
        )
    arrays, streamed = {}, []
    for key, value in source.items():
        split = split_named(str(key))
        if split is None or value is None:
            arrays[key] = value
            continue
        if is_stream(value):
            value = read_stream(value, split, wanted.shapes, console)
            streamed.append(split)
        arrays[f"x_{key}"], arrays[f"y_{key}"] = value if _is_pair(value) else (value, None)
    return arrays, streamed


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2


def _by_split(arrays: Mapping[str, Any], console: Console) -> dict[str, Samples]:
    columns: dict[str, dict[str, dict[str, Column]]] = {}
    ignored = []
    for key, value in arrays.items():
        match = _KEY.fullmatch(str(key).strip())
        if match is None or (split := split_named(match[2])) is None:
            ignored.append(str(key))
        elif value is not None:
            letter = match[1].lower()
            side = columns.setdefault(split, {"x": {}, "y": {}})[letter]
            for name, array in named_parts(value, match[3] or "").items():
                if name in side:
                    raise KerfError(f"The data holds {key} twice, in two spellings. Keep one.")
                title = key if match[3] else f"{key} {name}".strip()
                side[name] = _checked(array, title, letter == "y")
    if ignored and "train" in columns:
        console.warn(f"These arrays of the data are not used: {', '.join(ignored)}.")
    return {split: _samples(split, **sides) for split, sides in columns.items()}


def _checked(value: Any, title: str, may_be_text: bool) -> Column:
    column = value if isinstance(value, Column) else _in_memory(value, title)
    if column.dtype.kind not in "iubf" and not (column.is_text and may_be_text):
        raise KerfError(
            f"{title} must hold numbers; got {column.dtype}. For text, give the model's tokens."
        )
    if column.is_text:
        # pandas marks a missing name with None or NaN.
        row = column.first_row(np.vectorize(lambda v: not isinstance(v, str | bytes) or not v))
        fault = "a label that is missing or is not text"
    else:
        row = column.first_row(lambda x: ~np.isfinite(x)) if column.dtype.kind == "f" else None
        fault = "NaN or infinity"
    if row is not None:
        raise KerfError(f"{title} holds {fault} in row {row}. Fill or drop such rows.")
    return column


def _in_memory(value: Any, title: str) -> Column:
    try:
        array = np.asarray(value)
        if array.dtype.hasobject and not any(isinstance(v, str | bytes) for v in array.flat):
            array = array.astype(float)  # A table whose columns differ in type.
    except (ValueError, TypeError) as error:
        raise KerfError(f"{title} is not a regular array: {gist(error)}.") from error
    if array.ndim == 0 or array.size == 0:
        raise KerfError(f"{title} must have a row for each sample; its shape is {array.shape}.")
    return Column.of(array)


def _samples(split: str, x: dict[str, Column], y: dict[str, Column]) -> Samples:
    if not x:
        raise KerfError(f"The data has y_{split} but no x_{split}.")
    counts = [column.count for column in (*x.values(), *y.values())]
    if len(set(counts)) > 1:
        raise KerfError(
            f"x_{split} and y_{split} must have one row for each sample; their lengths are "
            f"{', '.join(map(str, counts))}."
        )
    return Samples(x, y, np.arange(counts[0]))
