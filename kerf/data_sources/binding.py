"""This module matches the data's arrays to a model's inputs and outputs."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from kerf.core.column import Column, as_bytes
from kerf.core.data import Data, Port, Samples
from kerf.core.errors import KerfError
from kerf.data_sources.features import has_unit
from kerf.data_sources.options import DataOptions
from kerf.utils.arrays import Array


def bind(data: Data, inputs: Sequence[Port], outputs: Sequence[Port], options: DataOptions) -> Data:
    """Return the data in the model's order, names, shapes and dtypes, with its inputs scaled."""

    def bound(samples: Samples) -> Samples:
        columns = _in_order(samples.inputs, inputs, "input", "x")
        fitted = [_fitted(columns[port.name], port) for port in inputs]
        labels = _in_order(samples.labels, outputs, "output", "y") if samples.labels else {}
        labelled = [port for port in outputs if port.name in labels]
        for port in labelled:
            _check_amounts(labels[port.name], port)
        return dataclasses.replace(
            samples,
            inputs=scaled(fitted, inputs, options.scale, options.input_offset),
            labels=labels,
            weights=_weights(samples, labelled) if samples.weights else {},
        )

    return Data(bound(data.train), bound(data.validation), bound(data.test))


def _in_order(
    columns: dict[str, Column], ports: Sequence[Port], role: str, letter: str
) -> dict[str, Column]:
    names = [port.name for port in ports]
    aliases = {port.alias: port.name for port in ports if port.alias not in names}
    named = {aliases.get(key, key): column for key, column in columns.items()}
    # Outputs without labels, such as a recurrent state, learn from the original alone.
    if set(named) == set(names) or (letter != "x" and set(named) < set(names)):
        return {name: named[name] for name in names if name in named}
    if len(columns) == len(names) == 1:
        return dict(zip(names, columns.values(), strict=True))
    places = {str(index): name for index, name in enumerate(names)}
    if set(columns) == set(places) or (letter == "w" and set(columns) < set(places)):
        return {name: columns[place] for place, name in places.items() if place in columns}
    given = ", ".join(f"{letter}_train_{key}".rstrip("_") for key in columns)
    expected = ", ".join(f"{letter}_train_{name}" for name in names)
    raise KerfError(
        f"The model has {len(names)} {role}(s), and the data has {given}. Name the arrays "
        f"{expected}; in Python, give a dict by {role} name."
    )


def _fitted(column: Column, port: Port) -> Column:
    """Return the column in the shape and the dtype of this input."""
    if column.is_text != port.is_text:
        fix = "Convert it with astype(str)." if port.is_text else "Give the model's tokens."
        given = "text" if column.is_text else "numbers"
        raise KerfError(
            f"The model's input {port.name!r} takes {port.dtype}, and the data has {given}. {fix}"
        )
    shape = column.shape
    # A last axis of one, as grey images have, may be there or not.
    candidates = [shape, (*shape, 1), shape[:-1] if shape[-1:] == (1,) else shape]
    known = tuple(size or 0 for size in port.shape)
    if shape == (math.prod(known),):  # It is a table's row.
        candidates.append(known)
    fitting = [
        candidate
        for candidate in candidates
        if len(candidate) == len(port.shape)
        and all(size in (None, got) for size, got in zip(port.shape, candidate, strict=True))
    ]
    if not fitting:
        raise KerfError(
            f"The model's input {port.name!r} takes samples of shape {port.shape}, and the data's "
            f"have shape {shape}. Bring the data that the model was trained for, or reshape it."
        )
    if "int" in port.dtype:
        limits, (low, high, whole) = np.iinfo(port.dtype), column.extent
        if not whole or low < limits.min or high > limits.max:
            raise KerfError(
                f"The model's input {port.name!r} takes {port.dtype}, which can't hold the data's "
                f"values ({column.dtype}, from {low:g} to {high:g})."
            )
    column = column.reshaped(fitting[0])
    return column.mapped(as_bytes if port.is_text else lambda x: x.astype(port.dtype, copy=False))


def scaled(
    columns: Sequence[Column],
    ports: Sequence[Port],
    input_scale: float | Sequence[float],
    input_offset: float | Sequence[float],
) -> dict[str, Column]:
    """Turn each float input into x * scale + offset."""
    named = {port.name: column for port, column in zip(ports, columns, strict=True)}
    floats = {port.name: named[port.name] for port in ports if "float" in port.dtype}
    scales = _by_input("--input_scale", input_scale, floats)
    offsets = _by_input("--input_offset", input_offset, floats)
    for name, column in floats.items():
        scale, offset = scales.get(name, 1.0), offsets.get(name, 0.0)
        if np.any(scale != 1) or np.any(offset != 0):
            named[name] = _affine(column, scale, offset)
    return named


def _affine(column: Column, scale: float | Array, offset: float | Array) -> Column:
    return column.mapped(lambda values: (values * scale + offset).astype(values.dtype))


def _by_input(
    flag: str, given: float | Sequence[float], columns: dict[str, Column]
) -> dict[str, float | Array]:
    """Give one number to every input, or a number for each channel to those with that many."""
    numbers = np.atleast_1d(given)
    if len(numbers) == 1:
        return dict.fromkeys(columns, float(numbers[0]))
    found: dict[str, float | Array] = {}
    for name, column in columns.items():
        if column.shape[-1:] == numbers.shape:
            found[name] = numbers
        elif len(column.shape) > 2 and column.shape[0] == len(numbers):  # Its channels come first.
            found[name] = numbers.reshape(-1, *[1] * (len(column.shape) - 1))
    if not found:
        shapes = ", ".join(str(column.shape) for column in columns.values())
        raise KerfError(
            f"{flag} is one number, or one for each channel of a float input; got {len(numbers)}, "
            + (f"for samples of shape {shapes}." if shapes else "and no input is a float.")
        )
    return found


def _weights(samples: Samples, outputs: Sequence[Port]) -> dict[str, Column]:
    """Return weights for every labelled output. As in Keras, one array serves them all."""
    given = samples.weights
    if set(given) == {""}:
        given = {port.name: given[""] for port in outputs}
    given = _in_order(given, outputs, "labelled output", "w")
    count = next(iter(given.values())).count
    ones = Column(lambda rows: np.ones(len(rows), np.float32), count)
    return {port.name: _fitted_weights(given.get(port.name, ones), port) for port in outputs}


def _fitted_weights(column: Column, port: Port) -> Column:
    shape = column.shape[:-1] if column.shape[-1:] == (1,) else column.shape
    sizes = zip(port.shape, shape, strict=False)
    if len(shape) > len(port.shape) or any(size not in (None, got) for size, got in sizes):
        raise KerfError(
            f"Each sample's weight has shape {column.shape}, which doesn't fit the model's output "
            f"{port.name!r} of shape {port.shape}. Give one for each sample, or for each position."
        )
    return column.reshaped(shape).mapped(lambda values: values.astype(np.float32))


def _check_amounts(labels: Column, port: Port) -> None:
    """Refuse amounts such as $1000, which were read as class names, for an output of one value."""
    amounts = [name for name in labels.classes if has_unit(name)]
    if amounts and len(labels.classes) > 2 and port.shape[-1:] in ((), (1,)):
        raise KerfError(
            f"The model's output {port.name!r} is one number, and the label {amounts[0]!r} has a "
            "currency sign or a unit. Save the labels as plain numbers."
        )
