"""This module reads TFRecord files of `tf.Example`s, whose features are named like the inputs."""

import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from kerf.core.column import Column
from kerf.core.data import ModelPorts, Port, Raw
from kerf.core.errors import KerfError
from kerf.data_sources.images import MODES, cropped, decoded, resized
from kerf.data_sources.splits import split_in
from kerf.data_sources.spool import Spool
from kerf.data_sources.targets import as_line
from kerf.utils.arrays import Array
from kerf.utils.console import Console
from kerf.utils.text import gist, suggestion

_SUFFIX = re.compile(r"(?i)(\.(tfrecords?|tfrec|records?)(-\d+)?|-\d+-of-\d+)(\.gz|\.zlib)?$")
_DTYPES = {"float_list": np.float32, "int64_list": np.int64, "bytes_list": object}
_CHUNK = 256
Record = Mapping[str, Array]


class Shards(tuple[Path, ...]):
    """These files are one split."""


def holds_records(path: Path) -> bool:
    return path.is_file() and bool(_SUFFIX.search(path.name))


def shards_by_split(paths: Iterable[Path]) -> dict[str, Shards]:
    """Files that are named after no split are the training samples."""
    found: dict[str, list[Path]] = {}
    for path in sorted(paths):
        found.setdefault(split_in(_SUFFIX.sub("", path.name)) or "", []).append(path)
    if [*found] in ([""], ["val"], ["test"]):
        return {"train": Shards(*found.values())}
    if "train" not in found:
        raise KerfError(
            f"No TFRecord file in {path.parent} has train in its name. Name them after their "
            "splits, such as train-00000-of-00002.tfrecord and test.tfrecord."
        )
    return {split: Shards(each) for split, each in found.items() if split}


def read_records(
    shards: Shards, labels: Sequence[str], ports: ModelPorts, console: Console
) -> tuple[dict[str, Column], ...]:
    """Return the inputs, and the features that `labels` names."""
    title = str(shards[0]) + f" and {len(shards) - 1} more" * (len(shards) > 1)
    if (first := next(_records(shards), None)) is None:
        raise KerfError(f"There are no records in {title}.")
    for name in (name for name in labels if name not in first):
        listed = suggestion(name, first) or f" It has {gist(', '.join(sorted(first)))}."
        raise KerfError(f"--label_column {name!r} is no feature of {title}.{listed}")
    features = _input_features({k: x for k, x in first.items() if k not in labels}, ports, title)
    inputs = {port.name: Spool(title) for port in features}
    answers: dict[str, list[Array]] = {name: [] for name in labels}
    numbered = enumerate(console.track(_records(shards), "read records"), 1)
    while chunk := list(itertools.islice(numbered, _CHUNK)):
        for port, name in features.items():
            places = ((record, f"record {number} of {title}") for number, record in chunk)
            rows = [_as_input(x, name, port, ports.raw, where) for x, where in places]
            for part in [np.stack(rows)] if len({x.shape for x in rows}) == 1 else rows:
                inputs[port.name].add(part if part.ndim > rows[0].ndim else part[None])
        for name, values in answers.items():
            values += (record.get(name, np.zeros(0, first[name].dtype)) for _, record in chunk)
    found = {name: _as_labels(name, values, title) for name, values in answers.items()}
    found = found if len(found) != 1 else {"": next(iter(found.values()))}
    return {name: spool.column() for name, spool in inputs.items()}, found


def _records(shards: Shards) -> Iterator[Record]:
    for path in shards:
        kind = {".gz": "GZIP", ".zlib": "ZLIB"}.get(path.suffix.lower(), "")
        try:
            for batch in tf.data.TFRecordDataset(str(path), kind).batch(_CHUNK):
                for features in (tf.train.Example.FromString(x).features for x in batch.numpy()):
                    kinds = ((k, x, x.WhichOneof("kind")) for k, x in features.feature.items())
                    yield {k: np.array(getattr(x, y).value, _DTYPES[y]) for k, x, y in kinds if y}
        except (tf.errors.DataLossError, DecodeError) as error:
            raise KerfError(
                f"{path} is cut off, or is no TFRecord file of tf.Examples. If it is compressed, "
                "end its name with .gz."
            ) from error


def _input_features(record: Record, ports: ModelPorts, title: str) -> dict[Port, str]:
    """A model with one input takes the one feature that fits it, whatever its name."""
    found = {}
    for port in ports.inputs or [Port("", (None, None, 3), "float32")]:
        names = [name for name in (port.name, port.alias) if name in record][:1]
        if not names and len(ports.inputs) < 2:
            names = [name for name, values in record.items() if _fits(values, port)]
        if len(names) != 1:
            raise KerfError(
                f"The model's input {port.name!r} needs a feature of that name, and {title} has "
                f"{gist(', '.join(sorted(record))) or 'none'}. Name the labels with "
                "--label_column, or parse the records yourself and give --dataset file.py:function."
            )
        found[port] = names[0]
    return found


def _fits(values: Array, port: Port) -> bool:
    size = None if None in port.shape else math.prod(side or 0 for side in port.shape)
    if port.is_text or values.dtype != object:
        return port.is_text == (values.dtype == object) and size in (None, values.size)
    return values.size == 1 and (len(values[0]) == size or _is_image(values[0], port))


def _is_image(content: bytes, port: Port) -> bool:
    is_encoded = content.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF"))
    return is_encoded and (len(port.shape) == 2 or port.shape[2:] in [(x,) for x in MODES])


def _as_input(record: Record, name: str, port: Port, raw: Raw | None, where: str) -> Array:
    """Bytes for an input of numbers are an image file, or one byte for each value."""
    if (values := record.get(name)) is None or not _fits(values, port):
        got = "is missing" if values is None else f"has {values.size} value(s)"
        raise KerfError(
            f"In {where}, {name!r} {got}, and the model takes {port.dtype} of shape {port.shape}. "
            "Fill or drop such records, or parse them yourself and give --dataset file.py:function."
        )
    if values.dtype == object and not port.is_text and _is_image(values[0], port):
        pixels = decoded(io.BytesIO(values[0]), (*port.shape, 1)[2] or 3, deep=False)
        sides = zip(port.shape, pixels.shape, strict=False)
        shape = tuple(size or own for size, own in sides)
        return resized(cropped(pixels, shape) if raw is Raw.PHOTOS else pixels, shape)
    if values.dtype == object and not port.is_text:
        values = np.frombuffer(values[0], np.uint8)
    return values.reshape([size or -1 for size in port.shape])


def _as_labels(name: str, rows: Sequence[Array], title: str) -> Any:
    """Features whose length varies, such as an image's boxes, are ragged labels."""
    if len(sizes := {row.size for row in rows}) == 1:
        return np.stack(rows).reshape(len(rows), *sizes - {1})
    if sizes == {0, 1}:
        number = 1 + next(place for place, row in enumerate(rows) if not row.size)
        raise KerfError(f"Record {number} of {title} has no {name!r}. Fill or drop such records.")
    return np.array([*map(as_line, rows)], object)
