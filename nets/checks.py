"""This module checks, before any work, that a model can be copied and that its data suits it."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerf.core.data import Data, Port
from kerf.core.errors import KerfError
from kerf.nets.graph import Step
from kerf.nets.net import Net
from kerf.nets.tree import hooked
from kerf.utils.arrays import Array
from kerf.utils.console import Console

_TOLERANCE = 1e-3
"""Threads may add floats in another order each time, which moves a value by far less than this."""


def check_outputs(net: Net) -> None:
    for port in net.outputs:
        if port.is_text:
            raise KerfError(
                f"The model's output {port.name!r} is text, and Kerf compares numbers. Give the "
                "model up to its scores, and add the last layers again afterwards."
            )


def check_copy(original: Net, copy: Net, inputs: Sequence[Array]) -> None:
    """Refuse a model whose copy gives other outputs, since every figure comes from the copy."""
    outputs = copy(inputs)
    if any(map(differ, outputs, copy(inputs))):
        path = _random_layer(copy, inputs) or ""
        raise KerfError(
            f"{path or copy.model.name!r} ({type(copy.layers[path]).__name__}) is random at "
            "inference, so no plan can be compared with the original. Make it draw only when "
            "training is true; a VAE's sampling layer then passes on the mean."
        )
    if original.model is copy.model:
        return
    with keras.StatelessScope():  # This is the caller's own model.
        wanted = original(inputs)
    for port, theirs, ours in zip(copy.outputs, wanted, outputs, strict=True):
        if differ(theirs, ours):
            raise KerfError(
                f"A copy of the model gives another {port.name!r} than the model itself, so a "
                "layer has state that is neither a weight nor in its get_config. Add it to "
                "either, and check that the model survives model.save."
            )


def check_tokens(net: Net, data: Data) -> None:
    """Refuse a token that an embedding lacks, which would stop the run when its batch came up."""
    for port, step in _first_steps(net, keras.layers.Embedding):
        for split in (data.train, data.validation, data.test):
            (low, high, _), size = split.inputs[port.name].extent, step.operation.input_dim
            if low < 0 or high >= size:
                raise KerfError(
                    f"The embedding {step.path!r} takes tokens from 0 to {size - 1}, and the "
                    f"data's run from {low:g} to {high:g}."
                )


def warn_of_unknown_words(net: Net, inputs: Sequence[Array], console: Console) -> None:
    """Warn of values that a lookup spells otherwise, since it takes them without complaint."""
    for port, step in _first_steps(net, keras.layers.StringLookup):
        known = list(map(str, step.operation.get_vocabulary(include_special_tokens=False)))
        if not (port.is_text and known):
            continue
        values = {value.decode(errors="replace") for value in inputs[net.inputs.index(port)].flat}
        unknown, spellings = sorted(values.difference(known)), {_folded(k): k for k in known}
        near = [value for value in unknown if _folded(value) in spellings]
        if near or len(unknown) == len(values):
            value = (near or unknown)[0]
            share = "knows none" if len(unknown) == len(values) else "doesn't know some"
            console.warn(
                f"{step.path!r} {share} of the values of {port.name!r}. Check the spelling, the "
                "spaces and --encoding."
            )
            # A warning goes into the report, which must hold none of the data.
            spelled = spellings.get(_folded(value), known[0])
            console.say(f"The data has {value!a}, and the vocabulary {spelled!a}.")


def _folded(word: str) -> str:
    """Return a word without the case, padding, full stop and Unicode form that exports vary."""
    return unicodedata.normalize("NFKC", word).casefold().strip().removesuffix(".")


def _first_steps(net: Net, kind: type) -> Iterator[tuple[Port, Step]]:
    """Yield each layer of this kind that reads an input directly, with that input."""
    for index, port in enumerate(net.inputs):
        for step in net.graph.readers.get(index, []) if net.graph else []:
            if isinstance(step.operation, kind):
                yield port, step


def differ(first: Any, second: Any) -> bool:
    """Tell whether two tensors of numbers differ by more than rounding explains."""
    first, second = np.asarray(first, np.float32), np.asarray(second, np.float32)
    return bool(np.abs(first - second).max(initial=0) > _TOLERANCE * np.abs(first).max(initial=0))


def _random_layer(net: Net, inputs: Sequence[Array]) -> str | None:
    """Return the path of the first layer whose output changes between two passes, if any does."""
    calls: list[tuple[str, list[Any]]] = []

    def record(path: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        flat = keras.tree.flatten(outputs) if tf.executing_eagerly() else []
        calls.append((path, [x for x in flat if isinstance(x, tf.Tensor) and x.dtype != tf.string]))
        return outputs

    with hooked((layer, partial(record, path)) for path, layer in net.layers.items()):
        net(inputs)
        count = len(calls)
        net(inputs)
    # A layer is recorded as it ends, so an inner one comes before the one that holds it.
    for (path, first), (_, second) in zip(calls[:count], calls[count:], strict=False):
        if any(map(differ, first, second)):
            return path
    return None
