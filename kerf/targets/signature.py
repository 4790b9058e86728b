"""A model is traced once as `serving_default`, which every runtime's file is made from."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from kerf.core.data import Port
from kerf.nets.net import Net
from kerf.nets.portable import portable
from kerf.nets.tree import Hook, hooked
from kerf.utils.arrays import Array

SIGNATURE = "serving_default"
_HALVES = ("float16", "bfloat16")
"""A server's REST interface can neither read nor write these, so such ports are float32."""


def served(port: Port) -> Port:
    return replace(port, dtype="float32") if port.dtype in _HALVES else port


def as_served(values: Array) -> Array:
    return values.astype("float32") if values.dtype.name in _HALVES else values


def trace(
    net: Net,
    computed: Mapping[str, Callable[[], Any]] | None = None,
    batch: int | None = None,
    hooks: Iterable[tuple[Any, Hook]] = (),
) -> Any:
    """Return the concrete function. It makes the `computed` weights, by path, on every call."""

    def serve(*inputs: Any) -> dict[str, Any]:
        values = [(net.weights[path], make()) for path, make in (computed or {}).items()]
        own = [_cast(x, port.dtype) for x, port in zip(inputs, net.inputs, strict=True)]
        with keras.StatelessScope(values) if values else nullcontext():
            pairs = zip(net.outputs, net(own), strict=True)
            return {port.name: _cast(output, served(port).dtype) for port, output in pairs}

    specs = [tf.TensorSpec((batch, *p.shape), served(p).dtype, p.name) for p in net.inputs]
    with portable(net), hooked(hooks):
        return tf.function(serve, autograph=False).get_concrete_function(*specs)


def resources(net: Net) -> list[Any]:
    """Return the tables, other resources and asset files that the layers hold."""
    kinds = (tf.saved_model.experimental.TrackableResource, tf.saved_model.Asset)
    found, seen = [], set[int]()

    def visit(value: Any) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, kinds):
            found.append(value)
        if isinstance(value, (*kinds, tf.Module, keras.Layer)):
            value = vars(value)
        if isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                visit(item)

    visit(net.model)
    return found


def _cast(tensor: Any, dtype: str) -> Any:
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)
