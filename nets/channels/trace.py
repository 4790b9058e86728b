"""This module records where each channel goes, and shows a rule its one step.

Every channel that a layer produces gets a number. Rules pass the numbers from a step's inputs to
its outputs, tie those that must go together, and pin those that can't go at all.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerf.nets.graph import Step
from kerf.nets.rewrite import Edit
from kerf.utils.arrays import Array

Kept = Callable[[Array], Array]
"""It takes channel numbers and tells whether each stays."""


class UnsupportedError(Exception):
    """A rule can't follow this use of its operation. The text says what is in the way."""


@dataclass(frozen=True)
class Channels:
    """These are the channels that the positions along one axis of a tensor belong to."""

    axis: int
    numbers: Array


@dataclass(frozen=True)
class Slice:
    """A slice is one axis of a weight that runs along channels."""

    weight: Any
    axis: int
    numbers: Array
    summed: bool
    """It is true where the layer sums over this axis, so that zeros there turn a channel off."""


@dataclass
class Trace:
    sources: list[str] = field(default_factory=list)
    """Each channel's source is the path of the layer that produces it."""
    ties: list[Array] = field(default_factory=list)
    pins: list[tuple[Array, str]] = field(default_factory=list)
    slices: list[Slice] = field(default_factory=list)
    edits: dict[int, Callable[[Kept], Edit]] = field(default_factory=dict)
    tensors: dict[int, Channels] = field(default_factory=dict)
    norms: dict[str, Channels] = field(default_factory=dict)
    """These layers, by path, have statistics that run across channels."""
    heads: dict[str, Array] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    """These layers, by path, have a matrix but no rule. Each comes with the advice to give."""
    _first_seen: dict[Any, Array] = field(default_factory=dict)

    def new(self, count: int, source: str) -> Array:
        self.sources += [source] * count
        return np.arange(len(self.sources) - count, len(self.sources))

    def tie(self, first: Array, second: Array) -> None:
        self.ties.append(np.stack(np.broadcast_arrays(first, second)).reshape(2, -1))

    def pin(self, numbers: Array, reason: str) -> None:
        self.pins.append((numbers, reason))

    def tie_repeats(self, key: Any, numbers: Array) -> None:
        """Make what is used twice, as a shared layer is, lose the same channels both times."""
        first = self._first_seen.setdefault(key, numbers)
        if len(first) == len(numbers):
            self.tie(first, numbers)
        else:
            self.pin(np.concatenate([first, numbers]), "a shared layer takes them at two widths")


class Site:
    """A site is one step as its rule sees it. Tracked inputs that the rule leaves get pinned."""

    def __init__(self, trace: Trace, step: Step) -> None:
        self.trace = trace
        self.step = step
        self.op = step.operation
        self.args, self.kwargs = step.node.arguments.args, step.node.arguments.kwargs
        self.tensors = list(step.node.input_tensors)
        self.output_shape = tuple(step.node.outputs[0].shape)
        self.taken: set[int] = set()

    def shape(self, index: int = 0) -> tuple[Any, ...]:
        return tuple(self.tensors[index].shape)

    def position(self, tensor: Any) -> int:
        return [id(other) for other in self.tensors].index(id(tensor))

    def peek(self, index: int = 0) -> Channels | None:
        return self.trace.tensors.get(self.step.inputs[index])

    def take(self, index: int = 0) -> Channels | None:
        """Return an input's channels, on whichever axis they lie."""
        self.taken.add(self.step.inputs[index])
        return self.peek(index)

    def along(self, axis: int, index: int = 0) -> Array:
        """Return the channel numbers along one axis of an input. Untracked ones come pinned."""
        shape, found = self.shape(index), self.peek(index)
        if found is not None and found.axis == axis % len(shape):
            self.take(index)
            return found.numbers
        if shape[axis] is None:
            raise UnsupportedError("its input has no fixed width")
        numbers = self.trace.new(shape[axis], "")
        self.trace.pin(numbers, f"{self.step.path} joins them to channels that can't be removed")
        return numbers

    def produce(self, count: int, part: str = "") -> Array:
        return self.trace.new(count, self.step.path + part)

    def cut(self, weight: Any, axis: int, numbers: Array, summed: bool = False) -> None:
        if weight is None:
            return
        axis %= len(weight.shape)
        if weight.shape[axis] != len(numbers):
            raise UnsupportedError(f"axis {axis} of its {weight.name} is not {len(numbers)} wide")
        self.trace.tie_repeats((id(weight), axis), numbers)
        self.trace.slices.append(Slice(weight, axis, numbers, summed))

    def edit(self, make: Callable[[Kept], Edit]) -> None:
        self.trace.edits[id(self.op)] = make

    def resize(self, **widths: Array) -> None:
        """Set each of these constructor arguments to the number of its channels that stay."""
        self.edit(lambda kept: Edit({name: count(kept, n) for name, n in widths.items()}))

    def output(self, axis: int, numbers: Array) -> Channels:
        return Channels(axis % len(self.output_shape), numbers)

    def channel_axis(self) -> int:
        return 1 if getattr(self.op, "data_format", None) == "channels_first" else -1


Rule = Callable[[Site], Channels | list[Channels | None] | None]


def count(kept: Kept, numbers: Array) -> int:
    return int(kept(numbers).sum())
