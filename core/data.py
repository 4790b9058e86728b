"""Samples and their splits, and the inputs and outputs that they must fit."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kerf.utils.arrays import Array, generator


@dataclass(frozen=True)
class Port:
    """One input or output of a model."""

    name: str
    shape: tuple[int | None, ...]
    """Without the batch axis."""
    dtype: str


class Batch(NamedTuple):
    inputs: list[Array]
    labels: list[Array]
    """One array for each output, or none at all."""


@dataclass(frozen=True)
class Samples:
    """A view of some rows of arrays. Values are cast and scaled a batch at a time."""

    inputs: dict[str, Array]
    labels: dict[str, Array]
    rows: Array
    dtypes: tuple[str, ...] = ()
    scale: float = 1.0
    offset: float = 0.0

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, positions: Array | slice) -> "Samples":
        return dataclasses.replace(self, rows=self.rows[positions])

    def draw(self, count: int, seed: int, purpose: str) -> "Samples":
        """At most `count` samples, chosen at random: files are often sorted by class."""
        return self.select(generator(seed, purpose).permutation(len(self))[:count])

    def take(self, positions: Array | slice) -> Batch:
        rows = self.rows[positions]
        inputs = [array[rows] for array in self.inputs.values()]
        for index, dtype in enumerate(self.dtypes):
            values = inputs[index].astype(dtype, copy=False)
            if "float" in dtype and (self.scale, self.offset) != (1.0, 0.0):
                values = (values * self.scale + self.offset).astype(dtype)
            inputs[index] = values
        return Batch(inputs, [array[rows] for array in self.labels.values()])

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield self.take(slice(start, start + size))

    def shuffled(self, size: int, seed: int) -> Iterator[Batch]:
        """Full batches without end, in a fresh order each epoch."""
        size = min(size, len(self))
        epoch = 0
        while True:
            order = generator(seed, "shuffle", epoch).permutation(len(self))
            for positions in np.split(order[: len(self) // size * size], len(self) // size):
                yield self.take(positions)
            epoch += 1


@dataclass(frozen=True)
class Data:
    train: Samples
    validation: Samples
    test: Samples
