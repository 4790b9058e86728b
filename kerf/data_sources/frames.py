"""This module takes a model's inputs and labels out of a pandas DataFrame."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kerf.core.data import ModelPorts, Port
from kerf.core.errors import KerfError
from kerf.data_sources.features import ColumnGroup, ColumnOrders, Header, MissingColumnError
from kerf.utils.arrays import Array
from kerf.utils.console import Console


def is_frame(value: Any) -> bool:
    """Tell whether this is a DataFrame, without importing pandas where the user has not."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def framed_like(value: Any, frame: Any, label_column: Sequence[str], ports: Sequence[Port]) -> Any:
    """Give a matrix the columns of a DataFrame that is as wide, with or without its labels."""
    if not isinstance(value, np.ndarray) or value.ndim != 2:
        return value
    columns = list(frame.columns)
    if value.shape[1] < len(columns):
        with suppress(MissingColumnError):
            labels = _header(frame, {}).find_labels(label_column)
            columns = [name for place, name in enumerate(columns) if place not in labels]
    is_one_array = len(ports) < 2 and not (label_column and len(columns) == frame.shape[1])
    if is_one_array or value.shape[1] != len(columns):
        return value
    return sys.modules["pandas"].DataFrame(value, columns=columns).infer_objects()


def read_frame(
    frame: Any,
    label_column: Sequence[str],
    ports: ModelPorts,
    labelled: bool,
    orders: ColumnOrders,
    console: Console,
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the inputs and the labels. `labelled` says that the labels come separately."""
    header = _header(frame, orders)
    labels = header.find_labels(label_column)
    features = [column for column in header.names if column not in labels]
    if not features:
        raise KerfError("The DataFrame has no column besides its labels.")
    inputs = header.input_groups(features, ports.inputs, labelled or bool(labels), console)
    if not ports.inputs and (text := [c for c in features if _holds_text(frame.iloc[:, c])]):
        # A subclassed model declares no inputs, and text can't share an array with numbers.
        inputs = [
            ColumnGroup(header.names[column], [column], column in text) for column in features
        ]
    for group in inputs:
        _check_types(frame, group)
    return _arrays(frame, inputs), _arrays(frame, header.label_groups(labels, ports.outputs))


def read_label_frame(frame: Any, ports: ModelPorts, orders: ColumnOrders) -> dict[str, Array]:
    """Return a DataFrame of labels as one label, or as one for each output."""
    header = _header(frame, orders)
    return _arrays(frame, header.label_groups(list(header.names), ports.outputs))


def _header(frame: Any, orders: ColumnOrders) -> Header:
    return Header("the DataFrame", dict(enumerate(map(str, frame.columns))), orders)


def _arrays(frame: Any, groups: Sequence[ColumnGroup]) -> dict[str, Array]:
    return {group.name: frame.iloc[:, group.columns].to_numpy() for group in groups}


def _holds_text(values: Any) -> bool:
    return values.dtype.kind == "O" and any(isinstance(value, str | bytes) for value in values)


def _check_types(frame: Any, group: ColumnGroup) -> None:
    for column in group.columns:
        values, name = frame.iloc[:, column], frame.columns[column]
        if (missing := values.isna().to_numpy()).any():
            raise KerfError(
                f"The DataFrame's column {name!r} holds NaN or nothing in row {missing.argmax()}. "
                "Fill or drop such rows."
            )
        kind = "times" if values.dtype.kind in "mM" else "text" if _holds_text(values) else None
        if kind and not group.is_text:
            raise KerfError(
                f"The DataFrame's column {name!r} holds {kind}, and the model takes numbers. "
                "Convert it, drop it, or give it as label_column if it holds the labels."
            )
