"""This module copies a model, with changes to some operations. The original is never touched."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import keras

from kerf.core.errors import KerfError
from kerf.nets.graph import substituted
from kerf.nets.internals import functional_of, lambda_output_shape, nodes_of, operation_of
from kerf.nets.lora import is_mergeable, merged_weights, without_lora
from kerf.nets.tree import is_graph, layers_by_path, weights_by_path
from kerf.nets.vocabularies import LOOKUPS, restore_vocabularies, vocabularies
from kerf.utils.arrays import Array
from kerf.utils.text import gist


@dataclass(frozen=True)
class Edit:
    config: Mapping[str, Any] = field(default_factory=dict)
    """These constructor arguments change."""
    call: Callable[..., Any] | None = None
    """It takes the operation's arguments and makes its outputs, in the operation's place."""
    layers: Sequence[Any] = ()
    """These new layers run one after another in the operation's place."""


def custom_objects(model: Any) -> dict[str, Any]:
    """Return the user's own classes and activations, by the names that a file gives them."""
    layers = layers_by_path(model).values()
    things: list[Any] = [type(layer) for layer in layers]
    things += [getattr(layer, "activation", None) for layer in layers]
    return {
        keras.saving.get_registered_name(thing): thing
        for thing in things
        if hasattr(thing, "__name__")
        and not thing.__module__.startswith(
            ("keras.src.layers", "keras.src.models", "keras.src.activations")
        )
    }


def rewrite(
    model: Any,
    edits: Mapping[int, Edit] | None = None,
    weights: Mapping[str, Array] | None = None,
) -> Any:
    """Return a copy with `edits` (by the id of an operation) and other `weights` (by path)."""
    with keras.saving.custom_object_scope(custom_objects(model)):
        if is_graph(model):
            copy = _Rewriter(edits or {}).model(model, None)
        else:
            copy = copy_layer(model, {})
            if built := model.get_build_config():
                copy.build_from_config(built)
    if is_graph(model):
        transfer(model, copy, weights or {})
    return copy


def transfer(source: Any, target: Any, changed: Mapping[str, Array]) -> None:
    """Give `target` the weights of `source`, but for the changed ones. LoRA terms are merged."""
    theirs, merged = weights_by_path(source), merged_weights(source, target)
    for path, weight in weights_by_path(target).items():
        if path in merged:
            weight.assign(changed.get(path, merged[path]))
            continue
        weight.assign(changed[path] if path in changed else theirs[path].value)
        if path in theirs and weight.trainable != theirs[path].trainable:
            weight.trainable = theirs[path].trainable
    for layer in layers_by_path(target).values():
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # It computes with copies of its weights.


def copy_layer(layer: Any, changes: Mapping[str, Any]) -> Any:
    if isinstance(layer, keras.layers.Lambda):
        # Its config holds bytecode without the function's globals.
        shape = lambda_output_shape(layer)
        return keras.layers.Lambda(
            layer.function, shape, layer.mask, layer.arguments, name=layer.name
        )
    try:
        copy = type(layer).from_config({**_config(layer), **changes})
    except Exception as error:
        raise KerfError(
            f"Kerf works on a copy of the model, and can't copy {layer.name!r} "
            f"({type(layer).__name__}): {gist(error)}. Give the class a get_config method that "
            "returns its constructor's arguments."
        ) from error
    copy.name = layer.name  # A get_config may leave it out, and paths depend on it.
    if isinstance(layer, keras.Layer):
        restore_vocabularies(copy, vocabularies(layer))  # The shape of its output may need them.
    return copy


def _config(layer: Any) -> dict[str, Any]:
    config = _unbuilt(layer.get_config())
    if isinstance(layer, (*LOOKUPS, keras.layers.TextVectorization)) and isinstance(
        config["vocabulary"], str
    ):
        config["vocabulary"] = None  # It names a file, which the exports must not depend on.
    return without_lora(config, is_mergeable(layer))


def _unbuilt(config: Any) -> Any:
    """Drop the input shapes that a wrapper's config records, since a cut may change them."""
    if isinstance(config, dict):
        return {key: _unbuilt(value) for key, value in config.items() if key != "build_config"}
    return [_unbuilt(item) for item in config] if isinstance(config, list) else config


class _Rewriter:
    def __init__(self, edits: Mapping[int, Edit]) -> None:
        self._edits = edits
        self._copies: dict[int, Sequence[Any]] = {}

    def model(self, model: Any, given: list[Any] | None) -> Any:
        """Rebuild a graph model. A nested one takes its widths from the `given` tensors."""
        inputs = [
            self._input(old, given[index] if given else old)
            for index, old in enumerate(model.inputs)
        ]
        values = dict(zip(map(id, model.inputs), inputs, strict=True))
        for node in nodes_of(model):
            outputs = keras.tree.flatten(self._call(node, *substituted(node, values)))
            values.update(zip(map(id, node.outputs), outputs, strict=True))
        if isinstance(model, keras.Sequential):
            layers = [new for old in model.layers for new in self._copies.get(id(old), ())]
            return keras.Sequential([*inputs, *layers], name=model.name)
        ends = []
        for structure in (functional_of(model).input, functional_of(model).output):
            end = keras.tree.map_structure(lambda tensor: values[id(tensor)], structure)
            # Keras 2 files come with their one input or output wrapped in a list.
            ends.append(
                end[0] if given is None and isinstance(end, list) and len(end) == 1 else end
            )
        return keras.Model(ends[0], ends[1], name=model.name)

    @staticmethod
    def _input(old: Any, like: Any) -> Any:
        shape = old.shape[1:]
        if len(like.shape) == len(old.shape):
            pairs = zip(shape, like.shape[1:], strict=True)
            shape = tuple(size and (new or size) for size, new in pairs)
        return keras.Input(shape, dtype=old.dtype, name=operation_of(old).name)

    def _call(self, node: Any, args: Any, kwargs: Any) -> Any:
        old = node.operation
        edit = self._edits.get(id(old), Edit())
        if edit.call is not None:
            return edit.call(*args, **kwargs)
        if id(old) not in self._copies:
            if is_graph(old):
                self._copies[id(old)] = [self.model(old, keras.tree.flatten(args or kwargs))]
            else:
                self._copies[id(old)] = edit.layers or [copy_layer(old, edit.config)]
                if not edit.layers and isinstance(old, keras.Layer):
                    self._share_sublayers(old, self._copies[id(old)][0])
        first, *rest = self._copies[id(old)]
        return reduce(lambda x, layer: layer(x), rest, first(*args, **kwargs))

    def _share_sublayers(self, old: Any, new: Any) -> None:
        """Keep one copy of a layer that other layers hold too, as with a tied embedding."""
        for name, inner in list(vars(old).items()):
            if not isinstance(inner, keras.Layer):
                continue
            if id(inner) in self._copies:
                if hasattr(new, name):
                    delattr(new, name)  # This takes it off the list of sub-layers too.
                setattr(new, name, self._copies[id(inner)][0])
            elif isinstance(own := getattr(new, name, None), keras.Layer):
                self._copies[id(inner)] = [own]
                self._share_sublayers(inner, own)
