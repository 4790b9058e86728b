"""This module holds a Keras model together with the names and order of its inputs and outputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerf.core.column import Column, as_bytes
from kerf.core.data import Port, Samples
from kerf.core.errors import KerfError
from kerf.nets.batch_statistics import without_updates
from kerf.nets.graph import Graph
from kerf.nets.internals import functional_of
from kerf.nets.ports import graph_ports, legal_name, ports
from kerf.nets.rewrite import Edit, rewrite, transfer
from kerf.nets.tree import is_graph, layers_by_path, overridden, weights_by_path
from kerf.utils.arrays import Array
from kerf.utils.bundles import digest


@dataclass(frozen=True, eq=False)
class Origin:
    """This is the model that an opened net was made from."""

    net: "Net"
    sources: Mapping[str, str]
    """For the path of each weight of the opened net, this is that of the same weight here."""
    whole: Mapping[str, str]
    """These layers, by path, could not be opened. Each comes with the reason."""
    from_hub: bool = False
    preprocessor: Any = None
    offsets: Mapping[str, float] = field(default_factory=dict)
    """These weights, by path, are this much more than the original's."""
    texts: Mapping[str, str] = field(default_factory=dict)
    """These are a preset's files on its tokenizer and its chats, by name."""


@dataclass(frozen=True, eq=False)
class Decoder:
    """It turns a net's outputs into the model's, and is never compressed."""

    net: "Net"
    places: tuple[int, ...]
    """It reads the net's inputs at these places too."""

    def inputs(self, given: Sequence[Any], heads: Sequence[Any]) -> list[Any]:
        return [*(given[place] for place in self.places), *heads]

    def predict(self, given: Sequence[Array], heads: Sequence[Array]) -> list[Array]:
        return self.net.predict(self.inputs(given, heads))


@dataclass(frozen=True, eq=False)
class Net:
    model: Any
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    structure: Any
    """This is how the model nests its inputs, with each one's position as the leaves."""
    origin: Origin | None = None
    decoder: Decoder | None = None
    signatures: tuple[Any, ...] = ()
    """These are the other ways in which a server's clients call the model."""

    @classmethod
    def around(cls, model: Any) -> "Net":
        """Wrap a graph model itself, and not a copy."""
        places = list(range(len(model.inputs)))
        structure = keras.tree.pack_sequence_as(functional_of(model).input, places)
        return cls(model, *graph_ports(model), structure)

    @property
    def takes_an_image(self) -> bool:
        """Tell whether the only input is (height, width, channels)."""
        first = any(getattr(x, "data_format", "") == "channels_first" for x in self.layers.values())
        port, *others = self.inputs
        return not others and len(port.shape) == 3 and not first and not port.is_text

    @property
    def from_hub(self) -> bool:
        return self.origin is not None and self.origin.from_hub

    @classmethod
    def of(cls, model: Any, samples: Samples) -> "Net":
        """Wrap a copy of the model. One without a graph learns its inputs from the samples."""
        if not model.built:
            raise KerfError("The model is not built. Bring a trained model.")
        if is_graph(model):
            return cls.around(rewrite(model))
        arrays = {
            name: _as_input(model, column, samples.rows[:1])
            for name, column in sorted(samples.inputs.items())
        }
        example: Any = arrays
        if all(name.isdigit() or not name for name in arrays):
            example = list(arrays.values()) if len(arrays) > 1 else next(iter(arrays.values()))
        example = keras.tree.map_structure(tf.convert_to_tensor, example)
        flat = keras.tree.flatten(example)
        copy = rewrite(model)
        result = copy(example, training=False)
        transfer(model, copy, {})
        made = keras.tree.flatten(result)
        return cls(
            copy,
            ports(example, ["input"] * len(flat), flat),
            ports(result, ["output"] * len(made), made),
            keras.tree.pack_sequence_as(example, list(range(len(flat)))),
        )

    def __call__(self, inputs: Sequence[Any], training: bool = False) -> list[Any]:
        return keras.tree.flatten(self.nested_outputs(inputs, training))

    def nested_outputs(self, inputs: Sequence[Any], training: bool = False) -> Any:
        nested = keras.tree.map_structure(lambda i: tf.convert_to_tensor(inputs[i]), self.structure)
        with (
            overridden(self.legal_names),
            without_updates(() if training else self.layers.values()),
        ):
            return self.model(nested, training=training)

    @cached_property
    def legal_names(self) -> list[tuple[Any, str, str]]:
        """List the layers to rename for tracing, where a layer's name becomes a graph's scope."""
        names = ((layer, legal_name(layer.name)) for layer in self.layers.values())
        return [(layer, "name", name) for layer, name in names if name != layer.name]

    def with_model(self, model: Any) -> "Net":
        return dataclasses.replace(self, model=model)

    def copy(
        self, edits: Mapping[int, Edit] | None = None, weights: Mapping[str, Array] | None = None
    ) -> "Net":
        twin = self.with_model(rewrite(self.model, edits, weights))
        if not is_graph(self.model):
            twin([port.zeros() for port in self.inputs])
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

    def digest(self) -> str:
        """Return a digest of the weights as they are now."""
        return digest([digest(np.asarray(weight.numpy())) for weight in self.weights.values()])

    @property
    def specs(self) -> list[Any]:
        return [tf.TensorSpec((None, *port.shape), port.dtype, port.name) for port in self.inputs]

    @cached_property
    def traced(self) -> Any:
        function = tf.function(lambda *inputs: self(inputs), autograph=False)
        return function.get_concrete_function(*self.specs)

    def predict(self, inputs: Sequence[Array]) -> list[Array]:
        return [output.numpy() for output in self.traced(*inputs)]


def _as_input(model: Any, column: Column, rows: Array) -> Array:
    """Choose a subclassed model's input dtype: integers are tokens if it has an embedding."""
    if column.is_text:
        return as_bytes(column.read(rows))
    embeds = any(isinstance(x, keras.layers.Embedding) for x in layers_by_path(model).values())
    return column.read(rows).astype("int32" if embeds and column.extent.whole else "float32")
