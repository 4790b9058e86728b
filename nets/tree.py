"""This module gives a model's layers and weights stable paths, and puts hooks on its layers."""

import fnmatch
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras

from kerf.nets.internals import BOOKKEEPING, functional_of

Hook = Callable[..., Any]
"""A hook is called as `hook(call, *args, **kwargs)`, in place of a layer's own `call`."""


class Seen(BaseException):
    """A hook raises it to end a pass early. Keras would rewrap an ordinary exception."""


def is_graph(layer: Any) -> bool:
    """Tell whether this is a Functional or built Sequential model that computes just its graph."""
    own_call = getattr(type(layer).call, "__qualname__", "") if hasattr(layer, "call") else ""
    if own_call == "Sequential.call":
        return functional_of(layer) is not None
    return own_call == "Functional.call"


def _attributes(owner: Any, kind: type, hidden: tuple[str, ...]) -> dict[int, tuple[str, Any]]:
    found: dict[int, tuple[str, Any]] = {}

    def visit(name: str, value: Any) -> None:
        if isinstance(value, kind):
            found.setdefault(id(value), (name, value))
        elif isinstance(value, list | tuple | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                visit(f"{name}_{key}", item)

    for name, value in vars(owner).items():
        if not name.startswith(hidden) and not name.endswith("trainable_variables"):
            visit(name.lstrip("_"), value)
    return found


def _children(layer: Any, hidden: tuple[str, ...]) -> list[tuple[str, Any]]:
    if is_graph(layer) or isinstance(layer, keras.Sequential):
        return [(path_of(child), child) for child in layer.layers]
    # Inside other layers, automatic names such as dense_7 change from load to load.
    return list(_attributes(layer, keras.Layer, hidden).values())


def layers_by_path(model: Any, hidden: tuple[str, ...] = BOOKKEEPING) -> dict[str, Any]:
    """Return every layer at any depth, once. The model itself has the empty path."""
    found: dict[int, tuple[str, Any]] = {}

    def visit(path: str, layer: Any) -> None:
        if id(layer) not in found:
            found[id(layer)] = (path, layer)
            for name, child in _children(layer, hidden):
                visit(join(path, name), child)

    visit("", model)
    return dict(found.values())


def own_weights(layer: Any, hidden: tuple[str, ...] = BOOKKEEPING) -> dict[str, Any]:
    """Return the weights of this layer and not of its sub-layers, by attribute name."""
    if is_graph(layer):
        return {}
    inherited = {id(weight) for _, child in _children(layer, hidden) for weight in child.weights}
    names = _attributes(layer, keras.Variable, hidden)
    own = [weight for weight in layer.weights if id(weight) not in inherited]
    return {names[id(w)][0] if id(w) in names else f"weight_{i}": w for i, w in enumerate(own)}


def weights_by_path(model: Any, hidden: tuple[str, ...] = BOOKKEEPING) -> dict[str, Any]:
    found: dict[int, tuple[str, Any]] = {}
    for path, layer in layers_by_path(model, hidden).items():
        for name, weight in own_weights(layer, hidden).items():
            found.setdefault(id(weight), (join(path, name), weight))
    return dict(found.values())


def name_for(path: str) -> str:
    """Return the name that gives a layer of a flat model this path. Keras allows no slashes."""
    return path.replace("/", "..")


def path_of(operation: Any) -> str:
    """Return an operation's path within its model."""
    return operation.name.replace("..", "/")


def weights_as_named(model: Any, names: Collection[str]) -> dict[str, Any]:
    """Return the weights under a stored file's paths.

    The first release passed over attributes such as `_self_attention`, and numbered their weights.
    """
    found = weights_by_path(model)
    return found if set(found) <= set(names) else weights_by_path(model, (*BOOKKEEPING, "_self_"))


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def matches(path: str, pattern: str) -> bool:
    """Tell whether a name or wildcard pattern picks this layer, or a layer that contains it."""
    parts = path.split("/")
    runs = ("/".join(parts[a:b]) for b in range(len(parts) + 1) for a in range(b))
    return any(run == pattern or fnmatch.fnmatchcase(run, pattern) for run in runs)


@contextmanager
def overridden(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Give each (layer, attribute) this value for a while. Use it on Kerf's own copies only."""
    undo = []
    try:
        for layer, name, value in changes:
            own = vars(layer)
            undo.append((own, name, {name: own[name]} if name in own else {}))
            own[name] = value
        yield
    finally:
        for own, name, previous in reversed(undo):
            del own[name]
            own.update(previous)


def hooked(hooks: Iterable[tuple[Any, Hook]]) -> AbstractContextManager[None]:
    """Route these layers' calls through their hooks."""
    return overridden((layer, "call", _routed(hook, layer.call)) for layer, hook in hooks)


def _routed(hook: Hook, call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: hook(call, *args, **kwargs)
