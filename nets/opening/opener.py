"""The opener runs a model's own code on symbolic tensors, with copies of its innermost layers.

Each layer of the result is named after its path in the original, so that paths stay the same.
"""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from kerf.core.errors import KerfError
from kerf.nets.channels.rules import rule_for
from kerf.nets.checks import differ
from kerf.nets.graph import substituted
from kerf.nets.internals import functional_of, keras_mask, nodes_of
from kerf.nets.net import Net, Origin
from kerf.nets.opening.free_axes import Size, with_free_axes
from kerf.nets.opening.stand_ins import StandIn, stand_in_for
from kerf.nets.rewrite import copy_layer, custom_objects
from kerf.nets.tree import (
    hooked,
    is_graph,
    join,
    layers_by_path,
    name_for,
    overridden,
    own_weights,
)
from kerf.utils.arrays import Array
from kerf.utils.text import gist


class CannotOpenError(Exception):
    """The text says what is in the way."""


def is_closed(net: Net) -> bool:
    """Tell whether the model hides any of its graph in code of its own."""
    return net.graph is None or any(_is_custom(step.operation) for step in net.graph.steps)


def _is_custom(layer: Any) -> bool:
    stock = type(layer).__module__.startswith("keras.") or rule_for(layer) is not None
    return isinstance(layer, keras.Layer) and not stock


def _any_symbolic(args: Any, kwargs: Any) -> bool:
    return any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten([args, kwargs]))


def opened(net: Net, inputs: Sequence[Array]) -> Net:
    """Return a copy that gives the same outputs on these inputs, or raise `CannotOpenError`."""
    reversed_ids: set[int] = set()
    with_losses: set[int] = set()

    def watch(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with overridden([(layer, "add_loss", lambda _: with_losses.add(id(layer)))]):
            reversed_ids.update([id(layer)] if kwargs.get("reverse") else [])
            return call(*args, **kwargs)

    with hooked((layer, partial(watch, layer)) for layer in net.layers.values()):
        wanted = net(inputs)
    reason = ""
    for far_origins in (True, False):
        try:
            result = _Opener(net, reversed_ids, with_losses, far_origins).run()
            # A second size of batch shows whether a size has been frozen into the graph.
            pairs = [*zip(wanted, result(inputs), strict=True)]
            pairs += zip((y[1:] for y in wanted), result([x[1:] for x in inputs]), strict=True)
            if not any(a.shape != b.shape or differ(a, b) for a, b in pairs):
                return result
            reason = "its layers give other outputs when they are taken apart"
        except Exception as error:  # The user's layers may raise anything.
            reason = gist(error)
    raise CannotOpenError(reason)


class _Link(NamedTuple):
    tensor: Any
    """It is held so that its id stays its own."""
    parent: Any
    order: int


class _Opener:
    def __init__(
        self, net: Net, reversed_ids: set[int], with_losses: set[int], far_origins: bool
    ) -> None:
        """With `far_origins`, free sizes are read near the inputs, where they pin no channel."""
        self._net, self._reversed, self._with_losses = net, reversed_ids, with_losses
        self._far_origins = far_origins
        self._paths = {id(layer): path for path, layer in net.layers.items()}
        self._given = [keras.Input(p.shape, dtype=p.dtype, name=p.name) for p in net.inputs]
        self._copies: dict[int, tuple[Any, StandIn]] = {}
        """This holds each layer or weight of the original with what stands for it, by its id."""
        self._named: dict[int, Any] = {}
        self._parents: dict[int, _Link] = {}
        self._counts: Counter[str] = Counter()
        self._whole: dict[str, str] = {}
        self._scope, self._is_tracing = "", True

    def run(self) -> Net:
        net = self._net
        inputs = keras.tree.map_structure(self._given.__getitem__, net.structure)
        call, symbolic_call = keras.Layer.__call__, keras.Operation.symbolic_call

        def intercept(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if id(layer) in self._paths and self._is_tracing:
                return self._call(layer, *args, **kwargs)
            if _any_symbolic(args, kwargs):
                return self._recorded(partial(call, layer), layer, args, kwargs)
            return call(layer, *args, **kwargs)

        def record(operation: Any, *args: Any, **kwargs: Any) -> Any:
            return self._recorded(partial(symbolic_call, operation), operation, args, kwargs)

        with (
            keras.saving.custom_object_scope(custom_objects(net.model)),
            mock.patch.object(keras.Layer, "__call__", intercept),
            mock.patch.object(keras.Operation, "symbolic_call", record),
            with_free_axes(self._origin),
        ):
            outputs = self._open(net.model, (inputs,), {})
        result = net.with_model(keras.Model(inputs, outputs, name=net.model.name))
        sources = self._sources(result)
        for path, weight in result.weights.items():
            weight.assign(tf.reshape((source := net.weights[sources[path]]).value, weight.shape))
            weight.trainable = source.trainable
        for layer in result.layers.values():
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()
        return replace(result, origin=Origin(net, sources, self._whole))

    def _sources(self, result: Net) -> dict[str, str]:
        """Return, for each weight's path, that of the original weight."""
        paths = {id(weight): path for path, weight in result.weights.items()}
        originals = {id(weight): path for path, weight in self._net.weights.items()}
        pairs = []
        for original, (copy, _) in self._copies.values():
            if isinstance(original, keras.Variable):
                pairs.append((copy.embeddings, original))
                continue
            theirs = layers_by_path(original)
            for path, ours in layers_by_path(copy).items():
                weights = (own_weights(each).values() for each in (ours, theirs[path]))
                pairs += zip(*weights, strict=False)
        found = {paths[id(a)]: originals[id(b)] for a, b in pairs if id(a) in paths}
        if len(set(found.values())) < len(found):
            raise CannotOpenError("a layer that can't be opened shares weights with another")
        return found

    def _call(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the call of one of the original's layers."""
        if not _any_symbolic(args, kwargs):
            if not isinstance(layer, keras.layers.Embedding) or np.shape(args[0])[:1] != (1,):
                raise CannotOpenError(f"{layer.name} is called on constants")
            args = (self._for_each_sample(np.asarray(args[0])),)
        # Left out, `training` follows the model's own.
        kwargs = {k: v for k, v in kwargs.items() if not (k == "training" and v is None)}
        if id(layer) not in self._copies:
            if is_graph(layer):
                return self._open(layer, args, kwargs)
            if (found := self._stand_in(layer)) is None and _is_custom(layer):
                copies = dict(self._copies)
                try:
                    return self._open(layer, args, kwargs)
                except Exception as error:  # It stays whole, and the layers around it are opened.
                    self._copies, self._whole[self._paths[id(layer)]] = copies, gist(error)
            self._keep(layer, found or self._copy(layer), self._paths[id(layer)])
        return self._copies[id(layer)][1].call(*args, **kwargs)

    def _copy(self, layer: Any) -> StandIn:
        try:
            return StandIn(copy := copy_layer(layer, {}), copy)
        except KerfError as error:
            if cause := self._whole.get(self._paths[id(layer)]):
                raise CannotOpenError(f"{layer.name}: {cause}") from error
            raise

    def _stand_in(self, layer: Any) -> StandIn | None:
        self._is_tracing = False
        try:
            with tf.init_scope():  # Trying the layer out must not show on the tape of `_run_code`.
                return stand_in_for(layer, id(layer) in self._reversed, _is_custom(layer))
        finally:
            self._is_tracing = True

    def _keep(self, original: Any, found: StandIn, path: str) -> None:
        found.layer.name = name_for(path)
        self._named[id(found.layer)] = found.layer
        self._copies[id(original)] = (original, found)

    def _for_each_sample(self, indices: Array) -> Any:
        """Return a batch of one set of indices as a tensor of the graph, with a row per sample."""
        zeros = Size(self._given[0], 0).zeros("int32")
        return ops.add(zeros[(slice(None), *[None] * (indices.ndim - 1))], indices.astype("int32"))

    def _looked_up(self, weight: Any, name: str) -> Any:
        """Return a weight that is shaped like one sample, such as a class token, as a tensor."""
        rows = math.prod(weight.shape[:-1])
        if id(weight) not in self._copies:
            table = keras.layers.Embedding(rows, weight.shape[-1])
            self._keep(weight, StandIn(table, table), join(self._scope, name))
        indices = np.arange(rows).reshape(weight.shape[:-1])
        return self._copies[id(weight)][1].call(self._for_each_sample(indices))

    def _open(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        outer, self._scope = self._scope, self._paths[id(layer)]
        try:
            return (self._replay if is_graph(layer) else self._run_code)(layer, args, kwargs)
        finally:
            self._scope = outer

    def _replay(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        graph, given = functional_of(model), args[0] if args else next(iter(kwargs.values()))
        if isinstance(given, dict) and isinstance(graph.input, dict):
            given = {name: given[name] for name in graph.input}
        values = dict(zip(map(id, graph.inputs), keras.tree.flatten(given), strict=True))
        for node in nodes_of(model):
            operation, (args, kwargs) = node.operation, substituted(node, values)
            if not isinstance(operation, keras.Layer):
                operation = copy_layer(operation, {})
            outputs = keras.tree.flatten(operation(*args, **kwargs))
            values.update(zip(map(id, node.outputs), outputs, strict=True))
        return keras.tree.map_structure(lambda tensor: values[id(tensor)], graph.output)

    def _run_code(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        weights = own_weights(layer)
        plain = (
            w.shape[:1] == (1,) and len(w.shape) > 2 and not w.regularizer for w in weights.values()
        )
        if not all(plain):
            raise CannotOpenError("it computes with weights of its own")
        draws = any(isinstance(x, keras.random.SeedGenerator) for x in vars(layer).values())
        if draws or id(layer) in self._with_losses or layer.activity_regularizer:
            raise CannotOpenError("it adds a loss or draws random numbers")
        parameters = inspect.signature(layer.call).parameters
        if "training" in parameters:
            # None lets a dropout inside follow the model, where a default of False would not.
            kwargs = {"training": None} | kwargs
        if "mask" in parameters and len(args) == 1 and kwargs.get("mask") is None:
            kwargs = kwargs | {"mask": keras.tree.map_structure(keras_mask, args[0])}
        tensors = [(layer, name, self._looked_up(w, name)) for name, w in weights.items()]
        # The tape sees any weight that would become a constant.
        with overridden(tensors), tf.GradientTape() as tape:
            outputs = layer.call(*args, **kwargs)
        read = {id(variable) for variable in tape.watched_variables()}
        if any(id(weight.value) in read for weight in self._net.weights.values()):
            raise CannotOpenError("it computes with the weights of another layer")
        return outputs

    def _recorded(self, call: Callable[..., Any], operation: Any, args: Any, kwargs: Any) -> Any:
        """Name a new operation after the layer whose code calls it, and note its first input."""
        given = keras.tree.flatten([args, kwargs])
        settings = (x for x in vars(operation).values() if isinstance(x, Size | list | tuple))
        if any(isinstance(x, Size) for x in (*given, *keras.tree.flatten([*settings]))):
            raise CannotOpenError(f"{operation.name} takes the size of a free axis")
        if id(operation) not in self._named:
            stem = join(self._scope, type(operation).__name__)
            self._counts[stem] += 1
            operation.name = name_for(f"{stem}.{self._counts[stem]}")
            self._named[id(operation)] = operation
        outputs = call(*args, **kwargs)
        tensors = [x for x in given if isinstance(x, keras.KerasTensor)]
        first = kwargs.get("query", tensors[0])
        if type(operation).__name__ == "Add":  # The shortcut leads back without passing a branch.
            first = min(tensors, key=lambda x: self._parents.get(id(x), _Link(x, x, -1)).order)
        for tensor in keras.tree.flatten(outputs):
            self._parents[id(tensor)] = _Link(tensor, first, len(self._parents))
        return outputs

    def _origin(self, tensor: Any, axis: int) -> Any:
        """Return the earliest tensor that seems to have this same free axis."""
        while self._far_origins and id(tensor) in self._parents:
            parent = self._parents[id(tensor)].parent
            if parent.shape[: axis + 1] != tensor.shape[: axis + 1]:
                break
            tensor = parent
        return tensor
