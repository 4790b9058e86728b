"""This module is the one place where Kerf reads Keras's private attributes.

Keras has no public way to read a graph. A version that lacks one of these gets a clear error.
"""

import importlib
from collections.abc import Iterator
from typing import Any

import keras

from kerf.core.errors import KerfError

TESTED_KERAS = ("3.12", "3.16")
"""The tests run on these two versions, the oldest and the newest that Kerf supports."""

BOOKKEEPING = (
    "_layers",
    "_self_unconditional",
    "_tracker",
    "_functional",
    "_operations",
    "_flattened",
)
"""Attributes that start so are Keras's own lists of a layer's parts, not names for them."""

_NAME_COUNTS = "object_name_uids"


def functional_of(model: Any) -> Any:
    """Return the model that holds the graph. An unbuilt Sequential model has none."""
    return _private(model, "_functional") if isinstance(model, keras.Sequential) else model


def nodes_of(model: Any) -> Iterator[Any]:
    """Yield the calls that make up a graph model, each after those that it depends on."""
    by_depth = _private(functional_of(model), "_nodes_by_depth")
    for depth in sorted(by_depth, reverse=True):
        yield from (node for node in by_depth[depth] if not _private(node, "is_input"))


def operation_of(tensor: Any) -> Any:
    """Return the layer or function whose output this symbolic tensor is."""
    return _private(_private(tensor, "_keras_history"), "operation")


def keras_mask(tensor: Any) -> Any:
    return _from_module("backend.common.masking", "get_keras_mask")(tensor)


def with_mask_of(source: Any, tensor: Any) -> Any:
    if tensor is not source and (mask := keras_mask(source)) is not None:
        _from_module("backend.common.masking", "set_keras_mask")(tensor, mask)
    return tensor


def lambda_output_shape(layer: Any) -> Any:
    return _private(layer, "_output_shape")


def attention_parts(layer: Any) -> dict[str, Any]:
    """Return an attention layer's projections by their role. Only some have a gate."""
    roles = [
        "query",
        "key",
        "value",
        "output",
        *["gate"] * bool(layer.get_config().get("use_gate")),
    ]
    return {role: _private(layer, f"_{role}_dense") for role in roles}


def compile_arguments(model: Any) -> dict[str, Any]:
    """Return the objects that `compile` was given, which the public config has only by name."""
    return dict(_private(model, "_compile_config").config) if model.compiled else {}


def is_keras2_graph(model: Any) -> bool:
    return _private(model, "_is_graph_network")


def keras2_ends(model: Any) -> tuple[Any, Any]:
    """Return a Keras 2 model's inputs and outputs, nested as it takes and gives them."""
    return _private(model, "_nested_inputs"), _private(model, "_nested_outputs")


def name_counts() -> Any:
    """Return the counts from which Keras numbers new layers, as in dense_7."""
    return _from_module("backend.common.global_state", "get_global_attribute")(_NAME_COUNTS)


def set_name_counts(counts: Any) -> None:
    _from_module("backend.common.global_state", "set_global_attribute")(_NAME_COUNTS, counts)


def shared_objects() -> Any:
    """Return the scope in which a layer that a config holds twice stays one layer."""
    return _from_module("saving.serialization_lib", "ObjectSharingScope")()


def _private(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _untested(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)


def _from_module(module: str, name: str) -> Any:
    try:
        return _private(importlib.import_module(f"keras.src.{module}"), name)
    except ImportError as error:
        raise _untested(f"keras.src.{module}") from error


def _untested(what: str) -> KerfError:
    oldest, newest = TESTED_KERAS
    return KerfError(
        f"Kerf needs {what}, which Keras {keras.__version__} lacks. Kerf is tested with Keras "
        f"{oldest} to {newest}: install one of those, or upgrade Kerf."
    )
