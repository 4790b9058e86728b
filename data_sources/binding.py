"""Matches the data's arrays to a model's inputs and outputs."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from kerf.core.data import Data, Port, Samples
from kerf.core.errors import KerfError
from kerf.core.settings import Settings
from kerf.utils.arrays import Array


def bind(data: Data, inputs: Sequence[Port], outputs: Sequence[Port], settings: Settings) -> Data:
    """The data in the model's order, names, shapes and dtypes."""

    def bound(samples: Samples) -> Samples:
        arrays = _in_order(samples.inputs, inputs, "input", "x")
        labels = _in_order(samples.labels, outputs, "output", "y") if samples.labels else {}
        return dataclasses.replace(
            samples,
            inputs={port.name: _fitted(arrays[port.name], port) for port in inputs},
            labels=labels,
            dtypes=tuple(port.dtype for port in inputs),
            scale=settings.input_scale,
            offset=settings.input_offset,
        )

    return Data(bound(data.train), bound(data.validation), bound(data.test))


def _in_order(
    arrays: dict[str, Array], ports: Sequence[Port], role: str, letter: str
) -> dict[str, Array]:
    names = [port.name for port in ports]
    if set(arrays) == set(names):
        return {name: arrays[name] for name in names}
    if len(arrays) == len(names) == 1:
        return dict(zip(names, arrays.values(), strict=True))
    if set(arrays) == {str(index) for index in range(len(names))}:
        return {name: arrays[str(index)] for index, name in enumerate(names)}
    given = ", ".join(f"{letter}_train_{key}".rstrip("_") for key in arrays)
    wanted = ", ".join(f"{letter}_train_{name}" for name in names)
    raise KerfError(
        f"The model has {len(names)} {role}(s), and the data has {given}. Name the arrays "
        f"{wanted}; in Python, give a dict by {role} name."
    )


def _fitted(array: Array, port: Port) -> Array:
    shape = array.shape[1:]
    # A last axis of one, as grey images have, may be there or not.
    fitting = [
        candidate
        for candidate in (shape, (*shape, 1), shape[:-1] if shape[-1:] == (1,) else shape)
        if len(candidate) == len(port.shape)
        and all(size in (None, got) for size, got in zip(port.shape, candidate, strict=True))
    ]
    if not fitting:
        raise KerfError(
            f"The model's input {port.name!r} takes samples of shape {port.shape}, and the data's "
            f"have shape {shape}. Bring the data that the model was trained for, or reshape it."
        )
    if "int" in port.dtype:
        limits = np.iinfo(port.dtype)
        whole = array.dtype.kind != "f" or (array == np.round(array)).all()
        if not whole or array.min() < limits.min or array.max() > limits.max:
            raise KerfError(
                f"The model's input {port.name!r} takes {port.dtype}, which can't hold the data's "
                f"values ({array.dtype}, from {array.min():g} to {array.max():g})."
            )
    return array.reshape(len(array), *fitting[0])
