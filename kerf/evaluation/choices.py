"""Losses, metrics and class weights are given for all outputs at once, or for each."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerf.core.errors import KerfError
from kerf.nets.ports import legal_name
from kerf.utils.arrays import Array
from kerf.utils.text import suggestion

ALL = ""
"""This key stands for every output that has no entry of its own."""


def by_output(given: Any, outputs: Sequence[str], flag: str) -> dict[str, list[Any]]:
    """Read a dict or a list as Keras's `compile` does, or text such as `auc,price:mae`."""
    if isinstance(given, str):
        items = (item.strip().rpartition(":") for item in given.split(",") if item.strip())
        pairs = [(name.strip(), value.strip()) for name, _, value in items]
    elif isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, list | tuple) and len(given) == len(outputs) > 1:
        pairs = list(zip(outputs, given, strict=True))
    else:
        pairs = [] if given is None else [(ALL, given)]
    found: dict[str, list[Any]] = {}
    for key, value in pairs:
        if (name := legal_name(str(key))) not in (ALL, *outputs):
            raise KerfError(
                f"--{flag} names the output {key!r}, and the model has {', '.join(outputs)}."
                + suggestion(name, outputs)
            )
        found.setdefault(name, []).extend(x for x in keras.tree.flatten(value) if x is not None)
    return found


def class_weights(given: Any, count: int, names: Sequence[str]) -> Array:
    """Return a weight for each class, from a dict or from text such as `0:1,1:20`."""
    if isinstance(given, str):
        given = dict(item.rpartition(":")[::2] for item in given.split(",") if item.strip())
    pairs = given.items() if isinstance(given, Mapping) else enumerate(np.ravel(given))
    numbers = {str(number): number for number in range(count)}
    numbers |= {name: number for number, name in enumerate(names)}
    weights = np.ones(count, np.float32)
    for key, value in pairs:
        is_number = isinstance(key, int | float | np.number) and 0 <= key < count
        number = int(key) if is_number else numbers.get(str(key).strip())
        try:
            weight = float(value)
        except (TypeError, ValueError):
            weight = math.nan
        if number is None or not 0 <= weight < math.inf:
            raise KerfError(
                f"--class_weight gives classes from 0 to {count - 1} a weight of 0 or more, as in "
                f"0:1,1:20; got {f'{key}:{value}'.lstrip(':')!r}."
            )
        weights[number] = weight
    if not weights.any():
        raise KerfError("--class_weight gives every class a weight of 0. Make one positive.")
    return weights
