"""This module matches the data's arrays to a model's inputs and outputs."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from kerf.core.column import Column
from kerf.core.data import Data, Port, Samples
from kerf.core.errors import KerfError
from kerf.data_sources.options import DataOptions


def bind(data: Data, inputs: Sequence[Port], outputs: Sequence[Port], options: DataOptions) -> Data:
    """Return the data in the model's order, names, shapes and dtypes."""

    def bound(samples: Samples) -> Samples:
        columns = _in_order(samples.inputs, inputs, "input", "x")
        labels = _in_order(samples.labels, outputs, "output", "y") if samples.labels else {}
        return dataclasses.replace(
            samples,
            inputs={port.name: _fitted(columns[port.name], port) for port in inputs},
            labels=labels,
            dtypes=tuple(port.dtype for port in inputs),
            scale=options.input_scale,
            offset=options.input_offset,
        )

    return Data(bound(data.train), bound(data.validation), bound(data.test))


def _in_order(
    columns: dict[str, Column], ports: Sequence[Port], role: str, letter: str
) -> dict[str, Column]:
    names = [port.name for port in ports]
    aliases = {port.alias: port.name for port in ports if port.alias not in names}
    named = {aliases.get(key, key): column for key, column in columns.items()}
    # Outputs without labels, such as a recurrent state, learn from the original alone.
    if set(named) == set(names) or (role == "output" and set(named) < set(names)):
        return {name: named[name] for name in names if name in named}
    if len(columns) == len(names) == 1:
        return dict(zip(names, columns.values(), strict=True))
    if set(columns) == {str(index) for index in range(len(names))}:
        return {name: columns[str(index)] for index, name in enumerate(names)}
    given = ", ".join(f"{letter}_train_{key}".rstrip("_") for key in columns)
    expected = ", ".join(f"{letter}_train_{name}" for name in names)
    raise KerfError(
        f"The model has {len(names)} {role}(s), and the data has {given}. Name the arrays "
        f"{expected}; in Python, give a dict by {role} name."
    )


def _fitted(column: Column, port: Port) -> Column:
    shape = column.shape
    # A last axis of one, as grey images have, may be there or not.
    candidates = [shape, (*shape, 1), shape[:-1] if shape[-1:] == (1,) else shape]
    known = tuple(size or 0 for size in port.shape)
    if shape == (math.prod(known),):  # A table's row.
        candidates.append(known)
    fitting = [
        candidate
        for candidate in candidates
        if len(candidate) == len(port.shape)
        and all(size in (None, got) for size, got in zip(port.shape, candidate, strict=True))
    ]
    if not fitting:
        spare = shape == (math.prod(known) + 1,)
        hint = " If one column of a .csv file holds the labels, give --label_column." * spare
        raise KerfError(
            f"The model's input {port.name!r} takes samples of shape {port.shape}, and the data's "
            f"have shape {shape}. Bring the data that the model was trained for, or reshape it."
            + hint
        )
    if "int" in port.dtype:
        limits, (low, high, whole) = np.iinfo(port.dtype), column.extent
        if not whole or low < limits.min or high > limits.max:
            raise KerfError(
                f"The model's input {port.name!r} takes {port.dtype}, which can't hold the data's "
                f"values ({column.dtype}, from {low:g} to {high:g})."
            )
    return column.reshaped(fitting[0])
