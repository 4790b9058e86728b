"""A block is a run of steps that reads one tensor, such as a residual block."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import keras

from kerf.nets.graph import Graph, Step
from kerf.nets.kernels import find_kernels
from kerf.nets.language.attention import CausalAttention
from kerf.nets.net import Net
from kerf.nets.tree import layers_by_path


@dataclass(frozen=True)
class Block:
    steps: Sequence[Step]
    inputs: Sequence[int]
    """The tensor that it works on comes first, and then any that are at hand."""
    outputs: Sequence[int]

    def __call__(self, given: Sequence[Any], weights: Sequence[tuple[Any, Any]] = ()) -> list[Any]:
        """`weights` pairs variables with the values that stand in for them."""
        values = dict(zip(self.inputs, given, strict=True))
        for step in self.steps:
            values.update(zip(step.outputs, step.run(values, weights), strict=True))
        return [values[tensor] for tensor in self.outputs]

    @property
    def layers(self) -> set[int]:
        """Return the ids of its layers, at any depth."""
        return {id(layer) for step in self.steps for layer in _layers(step)}


def _layers(step: Step) -> list[Any]:
    is_layer = isinstance(step.operation, keras.Layer)
    return [*layers_by_path(step.operation).values()] if is_layer else []


def is_language_model(net: Net) -> bool:
    return any(isinstance(layer, CausalAttention) for layer in net.layers.values())


def at_hand(net: Net) -> tuple[int, ...]:
    """Return the tensors that any block may read, which are a language model's tokens and mask."""
    return net.graph.inputs if net.graph and is_language_model(net) else ()


def bottlenecks(graph: Graph, but: Container[int] = ()) -> Iterator[Step]:
    """Yield each step whose one output is all that the later steps read, `but` for these inputs."""
    order = {step: index for index, step in enumerate(graph.steps)}

    def last_use(tensor: int) -> int:
        uses = [order[reader] for reader in graph.readers.get(tensor, [])]
        return len(order) if tensor in graph.outputs else max(uses, default=0)

    reach = max((last_use(x) for x in graph.inputs if x not in but), default=0)
    for step, index in order.items():
        inner = len(step.outputs) == 1 and step.outputs[0] not in graph.outputs
        if reach <= index and inner and len(graph.calls(step.operation)) == 1:
            yield step
        reach = max(reach, *map(last_use, step.outputs))


def block_ends(net: Net, among: Container[str]) -> list[str]:
    """Return the paths of the steps, `among` these, at which a net's blocks end.

    In a net of images, a block after the first has two kernels or more, and doesn't end with a
    depthwise one or a gate. It takes in the activation and the pooling after it, and ends with a
    feature map.
    """
    assert net.graph is not None
    if is_language_model(net):
        return _transformer_ends(net.graph, among)
    kinds = {id(kernel.source): kernel.kind for kernel in find_kernels(net)[0]}
    cuts = {step for step in bottlenecks(net.graph) if step.path in among}
    ends, held, end = list[str](), list[str](), ""
    for step in net.graph.steps:
        sides = step.node.outputs[0].shape[1:-1]
        is_map = any(side != 1 for side in sides)
        own = [kinds[id(layer)] for layer in _layers(step) if id(layer) in kinds and is_map]
        if own and end:
            ends, held, end = [*ends, end], [], ""
        held += own
        if step in cuts and is_map and len(held) > bool(ends) and held[-1] != "depthwise":
            end = step.path
    return [*ends, end] if end else ends


def _transformer_ends(graph: Graph, among: Container[str]) -> list[str]:
    """A block ends with the last sum before the next attention."""
    ends = [""]
    for step in graph.steps:
        if isinstance(step.operation, CausalAttention):
            ends.append("")
        elif isinstance(step.operation, keras.layers.Add) and step.path in among:
            ends[-1] = step.path
    return [end for end in ends[1:] if end]


def cut_at(net: Net, ends: Sequence[str]) -> list[Block]:
    """Each block gives its end's tensor. The last goes on, and gives the net's outputs after it.

    A language model's last block doesn't, as the logits of its samples could not be held.
    """
    graph, sides = net.graph, at_hand(net)
    assert graph is not None
    places = {step.path: index for index, step in enumerate(graph.steps)}
    starts = [0, *(places[end] + 1 for end in ends)]
    made = [[*graph.steps[places[end]].outputs] for end in ends]
    read = [(x[0], *sides) for x in (graph.inputs, *made)]
    if not sides:
        starts[-1], made[-1] = len(graph.steps), [*made[-1], *graph.outputs]
    steps = (graph.steps[start:end] for start, end in pairwise(starts))
    return [*map(Block, steps, read, made)]
