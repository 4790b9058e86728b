"""This module turns any data source that a user may give into three checked splits."""

import dataclasses
import glob
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kerf.core.data import Data, ModelPorts, Port, Raw, Samples
from kerf.core.errors import KerfError
from kerf.core.user_code import call_function, is_function
from kerf.data_sources import builtin
from kerf.data_sources.arrays import checked_splits
from kerf.data_sources.classes import listed_names, number_classes
from kerf.data_sources.features import ColumnOrders
from kerf.data_sources.frames import framed_like, is_frame, read_frame, read_label_frame
from kerf.data_sources.image_folders import has_images, read_images
from kerf.data_sources.npz import read_npz
from kerf.data_sources.options import DataOptions
from kerf.data_sources.plain_text import read_text
from kerf.data_sources.records import Shards, holds_records, read_records, shards_by_split
from kerf.data_sources.splits import by_split, in_fixed_order, make_splits, split_in, split_named
from kerf.data_sources.streams import is_stream, read_stream
from kerf.data_sources.targets import holds_lines
from kerf.utils.console import Console
from kerf.utils.text import gist, suggestion

_TABLES = (".csv", ".tsv")
_UNREAD_SUFFIXES = (".xls", ".xlsx", ".ods", ".parquet", ".npy", ".gz", ".zip", ".json")


def load_data(
    source: Any, options: DataOptions, console: Console, ports: ModelPorts | None = None
) -> Data:
    """Read, check and split the data. Tables, images and streams are fitted to the `ports`."""
    ports = ports or ModelPorts()
    class_names = listed_names(options.class_names, options.encoding)
    options = dataclasses.replace(options, class_names=class_names)
    if isinstance(source, str | os.PathLike):
        source = _opened(os.fspath(source), options, ports, console)
    arrays, streamed, has_table = {}, [], False
    orders: ColumnOrders = {}
    # The training table comes first, since the others' columns are put in its order.
    given = sorted(_as_mapping(source).items(), key=lambda item: split_in(str(item[0])) != "train")
    for key, value in given:
        if (split := split_named(str(key))) is None or value is None:
            arrays[key] = value
            continue
        if isinstance(value, str | os.PathLike) and holds_records(Path(value).expanduser()):
            value = Shards([Path(value).expanduser()])
        if isinstance(value, Shards):
            value, has_table = read_records(value, options.label_column, ports, console), True
        elif isinstance(value, str | os.PathLike):
            value = _read_table(Path(value).expanduser(), options, ports, orders, console)
            has_table = True
        elif is_stream(value):
            value = read_stream(value, split, () if ports.raw else ports.inputs, console)
            streamed.append(split)
        parts = value if _is_sample_tuple(value) and not _is_inputs(value, ports) else (value,)
        arrays |= {f"{letter}_{key}": part for letter, part in zip("xyw", parts, strict=False)}
    _frame_plain_tables(arrays, options.label_column, ports)
    takes_labels = _expand_frames(arrays, options, ports, orders, console)
    if options.label_column and not (has_table or takes_labels):
        console.warn("--label_column has no effect: it is for a .csv file or a lone DataFrame.")
    _drop_unused_inputs(arrays, ports.inputs, console)
    found = _with_targets(checked_splits(arrays, ports, console), options, console)
    found = number_classes(found, class_names)
    found |= {split: in_fixed_order(found[split]) for split in streamed}
    return make_splits(found["train"], found.get("val"), found.get("test"), console)


def _with_targets(
    splits: dict[str, Samples], options: DataOptions, console: Console
) -> dict[str, Samples]:
    """Keep the labels for an evaluation function. Some are for that alone, and train nothing.

    A dict may be named like the outputs and still not line up with them, as boxes don't.
    """
    labels = splits["train"].labels
    is_ragged = any(map(holds_lines, labels.values()))
    if is_ragged and not options.keeps_targets:
        console.warn("The labels are ragged, which only --evaluate can read, so they are not used.")
    trains = not is_ragged and (not options.keeps_targets or options.has_loss or len(labels) < 2)
    return {
        name: dataclasses.replace(
            each,
            targets=each.labels if options.keeps_targets else {},
            labels=each.labels if trains else {},
            weights=each.weights if trains else {},
        )
        for name, each in splits.items()
    }


def _opened(name: str, options: DataOptions, ports: ModelPorts, console: Console) -> Any:
    """Return what a path or a name stands for. A table stays a path, under its split."""
    path = Path(name).expanduser()
    known = name.lower().replace("_", "-").replace("cifar-", "cifar")
    listed = path.glob("[!.]*") if path.is_dir() else map(Path, glob.glob(str(path)))  # noqa: PTH207
    if records := [*filter(holds_records, [path] if path.is_file() else listed)]:
        return shards_by_split(records)
    if path.suffix.lower() in _UNREAD_SUFFIXES:
        raise KerfError(f"Kerf doesn't read {path.suffix} files. Save {path} as .csv or .npz.")
    if path.is_file():
        return {"train": path} if _is_table(path) else read_npz(path)
    if known in builtin.NAMES:
        return builtin.load_builtin(known, options.data_dir)
    if path.is_dir():
        suffixes = (*_TABLES, *[".txt"] * _takes_text(ports))
        tables = sorted(p for p in path.glob("[!.]*") if p.suffix.lower() in suffixes)
        if not tables or has_images(path):
            return read_images(path, ports.inputs, console, crop=ports.raw is Raw.PHOTOS)
        if "train" not in (splits := by_split(tables)):
            raise KerfError(
                f"No table in {path} has train in its name. Give one file as --dataset, or name "
                "them after their splits, such as train.csv and test.csv."
            )
        return splits
    if is_function(name):
        return call_function(name, "--dataset")
    raise KerfError(
        "--dataset is a .npz, .csv or TFRecord file, a folder of those or of images, "
        f"module:function, or one of {', '.join(builtin.NAMES)}; there is no file {name!r}."
        + ("" if path.suffix else suggestion(name, builtin.NAMES))
    )


def _takes_text(ports: ModelPorts) -> bool:
    return ports.raw in (Raw.TEXTS, Raw.PROSE)


def _is_table(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix not in (".npz", *_UNREAD_SUFFIXES) and not zipfile.is_zipfile(path)


def _read_table(
    path: Path, options: DataOptions, ports: ModelPorts, orders: ColumnOrders, console: Console
) -> Any:
    if not (path.is_file() and _is_table(path)):
        raise KerfError(f"A split that is given by its path is a .csv file, and {path} is none.")
    if _takes_text(ports) and path.suffix.lower() not in _TABLES and not options.label_column:
        return read_text(path, options.encoding, ports.raw is Raw.PROSE)
    from kerf.data_sources.tables import read_table  # It imports pandas, which is slow.

    return read_table(path, options, ports, orders, console)


def _as_mapping(source: Any) -> Mapping[str, Any]:
    """Return the data by split, or under a .npz file's keys."""
    if _is_sample_tuple(source):
        if any(map(is_stream, source)):
            raise KerfError(
                "Say which dataset is which: give {'train': ..., 'val': ..., 'test': ...}."
            )
        pairs = len(source) == 2 and all(map(_is_sample_tuple, source))
        if pairs and len(source[0][0]) != len(source[1][0]):  # So keras.datasets gives them.
            return dict(zip(("train", "test"), source, strict=True))
        return {"train": source}
    if is_stream(source) or hasattr(source, "__array__"):
        return {"train": source}
    if not isinstance(source, Mapping):
        raise KerfError(
            "The data is a path, a built-in set's name, an array x, a tuple (x, y) or (x, y, "
            "sample_weight), a DataFrame, a tf.data.Dataset, a keras.utils.PyDataset, or a dict "
            f"of these by split; got {type(source).__name__}."
        )
    return source


def _is_sample_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) in (2, 3)


def _is_inputs(value: tuple[Any, ...], ports: ModelPorts) -> bool:
    """Tell whether three arrays are a model's three inputs, and not x, y and sample weights."""
    return len(value) == len(ports.inputs) == 3 and hasattr(value[0], "dtype")


def _frame_plain_tables(
    arrays: dict[str, Any], label_column: Sequence[str], ports: ModelPorts
) -> None:
    """Read a plain matrix as a table where another split's DataFrame tells what its columns are."""
    for letter, labels, side in (("x", label_column, ports.inputs), ("y", (), ports.outputs)):
        keys = [key for key in arrays if str(key)[:1].lower() == letter and _split_of(key)]
        keys.sort(key=lambda key: _split_of(key) != "train")
        frame = next((arrays[key] for key in keys if is_frame(arrays[key])), None)
        for key in keys if frame is not None else ():
            arrays[key] = framed_like(arrays[key], frame, labels, side)


def _split_of(key: Any) -> str | None:
    """Return the split of a key such as x_train, and None for one that names a port too."""
    return split_named(str(key)[1:].strip("_ -"))


def _expand_frames(
    arrays: dict[str, Any],
    options: DataOptions,
    ports: ModelPorts,
    orders: ColumnOrders,
    console: Console,
) -> bool:
    """Replace each DataFrame by its arrays, and tell whether --label_column applied to any."""
    takes_labels = False
    for key, frame in [(key, value) for key, value in arrays.items() if is_frame(value)]:
        letter, split = str(key)[0].lower(), str(key)[1:]
        if _split_of(key) is None:  # It is for one port, or is not used.
            continue
        if letter != "x":
            arrays[key] = read_label_frame(frame, ports, orders)
            continue
        labelled = any(arrays.get(f"{y}{split}") is not None for y in "yY")
        columns = () if labelled else options.label_column
        arrays[key], labels = read_frame(frame, columns, ports, labelled, orders, console)
        if labels:
            arrays[f"y{split}"], takes_labels = labels, True
    return takes_labels


def _drop_unused_inputs(arrays: dict[str, Any], inputs: Sequence[Port], console: Console) -> None:
    """Take the model's inputs out of a dict that holds more, as `dict(frame)` does."""
    names = {name for port in inputs for name in (port.name, port.alias)}
    unused: dict[str, None] = {}
    for key, value in arrays.items():
        is_x = inputs and str(key)[:1] in ("x", "X") and isinstance(value, Mapping)
        if is_x and all(port.name in value or port.alias in value for port in inputs):
            unused |= {str(name): None for name in value if name not in names}
            arrays[key] = {name: part for name, part in value.items() if name in names}
    if unused:
        console.warn(f"The model has no input for these parts of x: {gist(', '.join(unused))}.")
