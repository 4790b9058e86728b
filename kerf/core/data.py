"""This module defines samples, their splits, and the inputs and outputs that they must fit."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kerf.core.column import Column
from kerf.utils.arrays import Array, generator


class Pixels(NamedTuple):
    """An image input is pixels from 0 to 255, times the scale plus the offset of their channel."""

    scale: tuple[float, ...]
    offset: tuple[float, ...]


@dataclass(frozen=True)
class Port:
    """A port is one input or output of a model."""

    name: str
    shape: tuple[int | None, ...]
    """The shape leaves out the batch axis."""
    dtype: str
    alias: str = ""
    """The alias is what Keras calls it, which a signature may not allow."""
    example: tuple[int, ...] | None = None
    """For an input, this is the shape that the data gives it."""
    pixels: Pixels | None = None
    classes: tuple[str, ...] = ()
    """For an output, these name the places along its last axis, if the names are known."""

    @property
    def is_text(self) -> bool:
        return self.dtype == "string"

    def zeros(self) -> Array:
        """Return a batch of one that the model accepts."""
        shape = (1, *(self.example or (size or 1 for size in self.shape)))
        # Empty text would leave a tokenizer's output with no length.
        return np.full(shape, b"0", object) if self.is_text else np.zeros(shape, self.dtype)


def label_files(outputs: Sequence[Port]) -> dict[str, str]:
    """Return the name and the text of a file for each output whose classes have names, in order."""
    named = [port for port in outputs if port.classes]
    names = ["labels.txt", *(f"labels-{place}.txt" for place in range(2, len(named) + 1))]
    texts = ("".join(f"{' '.join(x.split())}\n" for x in port.classes) for port in named)
    return dict(zip(names, texts, strict=False))


TEXT, TEXT_PAIR = (Port(name, (), "string", name) for name in ("text", "text_pair"))
"""A tokenizer takes one text, or two in turn."""


class Raw(Enum):
    """This is the kind of data that a model's preprocessor takes."""

    TEXTS = auto()
    PROSE = auto()
    """It is running text for a language model, whose labels are the next tokens."""
    PHOTOS = auto()


class Lengths(NamedTuple):
    """These are the numbers of real tokens in sequences that are padded a batch at a time."""

    read: Callable[[Array], Array]
    typical: int


class ModelPorts(NamedTuple):
    """These are a model's ports, where they are known before the data is read."""

    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    raw: Raw | None = None


@dataclass(frozen=True)
class Batch:
    inputs: list[Array]
    """Text comes as an object array of bytes."""
    labels: list[Array]
    """There is one array for each output that has labels."""
    weights: list[Array]
    """There is one array for each of `labels`, by sample or by position, or none at all."""


@dataclass(frozen=True)
class Samples:
    """Samples are a view of some rows of columns, which are read a batch at a time."""

    inputs: dict[str, Column]
    labels: dict[str, Column]
    rows: Array
    weights: dict[str, Column] = field(default_factory=dict)
    """These are the sample weights, under the names of the labels that they go with."""
    from_training: bool = False
    """It is true of samples cut from the training ones, which the model may have learned."""
    lengths: Lengths | None = None
    random_rows: Array | None = None
    """Of a time series, these are the rows of a cut at random, which stored digests go by."""
    targets: dict[str, Column] = field(default_factory=dict)
    """These are the labels as the user gave them, for the user's own evaluation function."""

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, positions: Array | slice) -> "Samples":
        return dataclasses.replace(self, rows=self.rows[positions])

    def draw(self, count: int, seed: int, purpose: str) -> "Samples":
        """Choose at most `count` samples at random, since files are often sorted by class."""
        return self.select(generator(seed, purpose).permutation(len(self))[:count])

    def take(self, positions: Array | slice) -> Batch:
        rows = self.rows[positions]
        sides = (self.inputs, self.labels, self.weights)
        return Batch(*([column.read(rows) for column in side.values()] for side in sides))

    def batches(self, size: int) -> Iterator[Batch]:
        return map(self.take, self.batch_positions(size))

    def batch_positions(self, size: int) -> list[Array]:
        """Cut the samples in order. A lone last one joins the batch before; see utils/onednn.py.

        Sequences are grouped by their length instead, so that no batch has any padding.
        """
        if self.lengths is None:
            starts = range(0, len(self) - (1 < size < len(self)), size)
            return np.split(np.arange(len(self)), starts[1:]) if starts else []
        lengths, typical, found = self.lengths.read(self.rows), self.lengths.typical, []
        for length in dict.fromkeys(lengths.tolist()):
            places = np.flatnonzero(lengths == length)
            most = max(size * typical // max(length, typical), 1)
            found += np.array_split(places, -(-len(places) // most))
        return found

    def shuffled(self, size: int, seed: int, start: int = 0) -> Iterator[Batch]:
        """Yield full batches without end, in a fresh order each epoch, from batch `start` on."""
        size = min(size, len(self))
        epoch, start = divmod(start, len(self) // size)
        while True:
            order = generator(seed, "shuffle", epoch).permutation(len(self))
            for positions in order[: len(self) // size * size].reshape(-1, size)[start:]:
                yield self.take(positions)
            epoch, start = epoch + 1, 0


@dataclass(frozen=True)
class Data:
    train: Samples
    validation: Samples
    test: Samples

    def unlabelled(self) -> "Data":
        return Data(*(dataclasses.replace(x, labels={}, weights={}) for x in vars(self).values()))
