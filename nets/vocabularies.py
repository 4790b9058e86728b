"""This module carries over the vocabularies of lookup layers, which are not among the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerf.core.data import Port
from kerf.nets.graph import Graph
from kerf.nets.tree import layers_by_path

LOOKUPS = (keras.layers.IntegerLookup, keras.layers.StringLookup)

Vocabulary = list[Any] | dict[str, list[Any]]
"""A vocabulary is its tokens, or in tf_idf mode a dict of `tokens` and `idf_weights`."""


def lookups(model: Any) -> dict[str, Any]:
    """Return the lookup layers by path, those inside a TextVectorization among them."""
    return {path: x for path, x in layers_by_path(model).items() if isinstance(x, LOOKUPS)}


def words_by_input(graph: Graph | None, inputs: Sequence[Port]) -> dict[str, list[str]]:
    """Return, for each input, the words of the `StringLookup` layers that read it directly."""
    found: dict[str, list[str]] = {}
    for place, port in enumerate(inputs):
        for step in graph.readers.get(place, []) if graph and port.is_text else ():
            if isinstance(step.operation, keras.layers.StringLookup):
                words = step.operation.get_vocabulary(include_special_tokens=False)
                found.setdefault(port.name, []).extend(map(str, words))
    return found


def vocabularies(model: Any) -> dict[str, Vocabulary]:
    """Return, by path and fit for JSON, the vocabularies that the model's config doesn't hold."""
    found: dict[str, Vocabulary] = {}
    for path, layer in lookups(model).items():
        if isinstance(layer.get_config()["vocabulary"], list):
            continue
        kind = str if isinstance(layer, keras.layers.StringLookup) else int
        found[path] = tokens = [kind(token) for token in layer.get_vocabulary()]
        if layer.output_mode == "tf_idf":
            # The weights may be padded to max_tokens, which setting them does again.
            weights = np.asarray(layer.idf_weights)[: len(tokens)]
            found[path] = {"tokens": tokens, "idf_weights": weights.tolist()}
    return found


def restore_vocabularies(model: Any, found: Mapping[str, Vocabulary]) -> None:
    """Give the model's lookup layers what `vocabularies` returned."""
    for path, layer in lookups(model).items() if found else ():
        if isinstance(vocabulary := found.get(path), dict):
            layer.set_vocabulary(vocabulary["tokens"], vocabulary["idf_weights"])
        elif vocabulary:
            layer.set_vocabulary(vocabulary)
