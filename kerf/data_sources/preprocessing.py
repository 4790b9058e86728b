"""Raw text and photos go through the model's own preprocessor, as they do for `predict`."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
from cachetools import LRUCache

from kerf.core.column import Column, as_bytes
from kerf.core.data import Data, ModelPorts, Raw, Samples
from kerf.core.errors import KerfError
from kerf.data_sources.sequences import MASK, real_lengths, with_lengths
from kerf.utils.arrays import Array

_LABELS, _WEIGHTS = "next token", "weight of the next token"
_CACHED_TOKENS = 5_000_000
"""These take some 50 MB, and are far more than calibrating and testing read."""
_CHUNK = 256


def preprocessed(data: Data, preprocessor: Callable[..., Any], raw: Raw, ports: ModelPorts) -> Data:
    """Return data that fits the model's own `ports`. Each row is processed when it is read."""
    step = _photos if raw is Raw.PHOTOS else partial(_tokens, raw=raw)
    return Data(*(step(samples, preprocessor, ports) for samples in vars(data).values()))


def _photos(samples: Samples, preprocessor: Callable[..., Any], ports: ModelPorts) -> Samples:
    ((_, photos),), (port,) = samples.inputs.items(), ports.inputs
    column = photos.mapped(lambda x: np.asarray(keras.tree.flatten(preprocessor(x))[0], port.dtype))
    return replace(samples, inputs={port.name: column})


def _tokens(
    samples: Samples, preprocessor: Callable[..., Any], ports: ModelPorts, raw: Raw
) -> Samples:
    tokens, count = _Tokens(samples.inputs, preprocessor), next(iter(samples.inputs.values())).count

    def column(key: str, dtype: str) -> Column:
        return Column(lambda rows: tokens.padded(key, rows).astype(dtype), count)

    inputs = {port.name: column(port.alias, port.dtype) for port in ports.inputs}
    samples = replace(samples, inputs=inputs)
    if raw is Raw.PROSE:
        if samples.labels:
            raise KerfError("A language model's labels are its next tokens. Give the text alone.")
        name = ports.outputs[0].name
        labels, weights = {name: column(_LABELS, "int32")}, {name: column(_WEIGHTS, "float32")}
        samples = replace(samples, labels=labels, weights=weights)
    return with_lengths(samples, tokens.lengths)


class _Tokens:
    """This holds the tokens of the rows that were read lately, each with one place of padding."""

    def __init__(self, texts: Mapping[str, Column], preprocessor: Callable[..., Any]) -> None:
        self._texts, self._preprocessor = list(texts.values()), preprocessor
        self._held: LRUCache[int, tuple[int, dict[str, Array]]]
        self._held = LRUCache(_CACHED_TOKENS, lambda entry: entry[0] + 50)
        self._lock = threading.Lock()  # Test passes read beside an export.

    def lengths(self, rows: Array) -> Array:
        return np.array([length for length, _ in self._entries(rows)])

    def padded(self, key: str, rows: Array) -> Array:
        entries = self._entries(rows)
        longest = max(length for length, _ in entries)
        each = (arrays[key][:longest] for _, arrays in entries)
        return np.stack([np.pad(x, (0, longest - len(x)), "edge") for x in each])

    def _entries(self, rows: Array) -> list[tuple[int, dict[str, Array]]]:
        with self._lock:
            found = {row: self._held[row] for row in rows.tolist() if row in self._held}
            missing = [row for row in dict.fromkeys(rows.tolist()) if row not in found]
            for start in range(0, len(missing), _CHUNK):
                chunk = missing[start : start + _CHUNK]
                arrays = self._tokenized(np.array(chunk))
                for place, length in enumerate(real_lengths(arrays[MASK]).tolist()):
                    own = {key: x[place, : length + 1].copy() for key, x in arrays.items()}
                    found[chunk[place]] = self._held[chunk[place]] = (length, own)
        return [found[row] for row in rows.tolist()]

    def _tokenized(self, rows: Array) -> dict[str, Array]:
        segments = [
            [text.decode(errors="replace") for text in part]
            for column in self._texts
            for part in as_bytes(column.read(rows)).reshape(len(rows), -1).T
        ]
        given = self._preprocessor(tuple(segments) if len(segments) > 1 else segments[0])
        inputs, labels, weights = keras.utils.unpack_x_y_sample_weight(given)
        arrays = {**inputs, _LABELS: labels, _WEIGHTS: weights}
        return {key: np.asarray(x) for key, x in arrays.items() if x is not None}
