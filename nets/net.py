"""A Keras model together with the names and order of its inputs and outputs."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerf.core.data import Port, Samples
from kerf.core.errors import KerfError
from kerf.nets.graph import Graph, functional_of, operation_of
from kerf.nets.rewrite import Edit, rewrite, transfer
from kerf.nets.tree import is_graph, layers_by_path, weights_by_path
from kerf.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class Net:
    """The one place where inputs and outputs get the names that every export uses."""

    model: Any
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    structure: Any
    """How the model wants its inputs nested, with each one's position as the leaves."""

    @classmethod
    def of(cls, model: Any, samples: Samples) -> "Net":
        """Wrap a copy of the model. One without a graph learns its inputs from the samples."""
        if not model.built:
            raise KerfError("The model is not built. Bring a trained model.")
        if is_graph(model):
            copy = rewrite(model)
            graph = functional_of(copy)
            inputs = _ports(graph.input, [operation_of(t).name for t in graph.inputs], graph.inputs)
            names = [operation_of(tensor).name for tensor in graph.outputs]
            structure = keras.tree.pack_sequence_as(graph.input, list(range(len(inputs))))
            return cls(copy, inputs, _ports(graph.output, names, graph.outputs), structure)
        arrays = {
            name: values[:1].astype(_dtype_for(model, values))
            for name, values in sorted(samples.inputs.items())
        }
        example: Any = arrays
        if all(name.isdigit() or not name for name in arrays):
            example = list(arrays.values()) if len(arrays) > 1 else next(iter(arrays.values()))
        flat = keras.tree.flatten(example)
        copy = rewrite(model)
        result = copy(example, training=False)
        transfer(model, copy, {})
        made = keras.tree.flatten(result)
        return cls(
            copy,
            _ports(example, ["input"] * len(flat), flat),
            _ports(result, ["output"] * len(made), made),
            keras.tree.pack_sequence_as(example, list(range(len(flat)))),
        )

    def __call__(self, inputs: Sequence[Any], training: bool = False) -> list[Any]:
        nested = keras.tree.map_structure(lambda i: tf.convert_to_tensor(inputs[i]), self.structure)
        return keras.tree.flatten(self.model(nested, training=training))

    def with_model(self, model: Any) -> "Net":
        return dataclasses.replace(self, model=model)

    def copy(
        self, edits: Mapping[int, Edit] | None = None, weights: Mapping[str, Array] | None = None
    ) -> "Net":
        twin = self.with_model(rewrite(self.model, edits, weights))
        if not is_graph(self.model):
            twin([np.zeros((1, *(n or 1 for n in port.shape)), port.dtype) for port in self.inputs])
            transfer(self.model, twin.model, weights or {})
        return twin

    @cached_property
    def layers(self) -> dict[str, Any]:
        return layers_by_path(self.model)

    @cached_property
    def weights(self) -> dict[str, Any]:
        return weights_by_path(self.model)

    @cached_property
    def graph(self) -> Graph | None:
        return Graph(self.model) if is_graph(self.model) else None

    @property
    def specs(self) -> list[Any]:
        return [tf.TensorSpec((None, *port.shape), port.dtype, port.name) for port in self.inputs]

    @cached_property
    def _traced(self) -> Any:
        return tf.function(lambda inputs: self(inputs), input_signature=[self.specs])

    def predict(self, inputs: Sequence[Array]) -> list[Array]:
        return [output.numpy() for output in self._traced(list(inputs))]


def _dtype_for(model: Any, values: Array) -> str:
    """A subclassed model declares no dtypes: integers are tokens if it has an embedding."""
    embeds = any(isinstance(x, keras.layers.Embedding) for x in layers_by_path(model).values())
    return "int32" if embeds and values.dtype.kind in "iu" else "float32"


def _ports(structure: Any, names: Sequence[str], tensors: Sequence[Any]) -> tuple[Port, ...]:
    if isinstance(structure, Mapping) and len(structure) == len(tensors):
        names = [str(path[0]) for path, _ in keras.tree.flatten_with_path(structure)]
    # A signature's names become those of graph nodes, which allow only these characters.
    names = [re.sub(r"[^A-Za-z0-9_.\-]|^[_\-]", "x", name) for name in names]
    return tuple(
        Port(
            name if names.count(name) == 1 else f"{name}_{names[:index].count(name)}",
            tuple(tensor.shape[1:]),
            keras.backend.standardize_dtype(tensor.dtype),
        )
        for index, (name, tensor) in enumerate(zip(names, tensors, strict=True))
    )
