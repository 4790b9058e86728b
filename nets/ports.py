"""This module gives a model's inputs and outputs the names that every export uses."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from kerf.core.data import Port
from kerf.nets.graph import Graph, Step
from kerf.nets.internals import functional_of, operation_of

_STATES = ("initial_state", "states")


def graph_ports(model: Any) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    graph = functional_of(model)
    inputs = ports(graph.input, [operation_of(t).name for t in graph.inputs], graph.inputs)
    names = [operation_of(tensor).name for tensor in graph.outputs]
    flat = Graph(model)
    sources = {made: given for step in flat.steps for given, made in _carried_states(step)}
    for index, tensor in enumerate(flat.outputs):
        if sources.get(tensor) in flat.inputs:
            names[index] = f"{inputs[sources[tensor]].name}_out"
    return inputs, ports(graph.output, names, graph.outputs)


def _carried_states(step: Step) -> list[tuple[int, int]]:
    """Pair each state that a recurrent layer or a cell is given with the one that it returns."""
    layer = step.operation
    if not (getattr(layer, "return_state", False) or hasattr(layer, "state_size")):
        return []
    args, kwargs = step.arguments(dict(zip(step.inputs, step.inputs, strict=True)))
    given = next((kwargs[key] for key in _STATES if key in kwargs), args[1:2])
    states = [state for state in keras.tree.flatten(given) if state is not None]
    if len(step.outputs) <= len(states):
        return []
    return list(zip(states, step.outputs[len(step.outputs) - len(states) :], strict=True))


def legal_name(name: str) -> str:
    """Replace the characters that the nodes of a graph, and so a signature, don't allow."""
    return re.sub(r"^[_\-]", "x", re.sub(r"[^A-Za-z0-9_.\-]", "_", name))


def ports(structure: Any, names: Sequence[str], tensors: Sequence[Any]) -> tuple[Port, ...]:
    """Describe these tensors as ports. A dict's keys go before `names`."""
    if isinstance(structure, Mapping) and len(structure) == len(tensors):
        names = [str(path[0]) for path, _ in keras.tree.flatten_with_path(structure)]
    legal = [*map(legal_name, names)]
    return tuple(
        Port(
            name if legal.count(name) == 1 else f"{name}_{legal[:index].count(name)}",
            tuple(tensor.shape[1:]),
            keras.backend.standardize_dtype(tensor.dtype),
            alias=names[index],
        )
        for index, (name, tensor) in enumerate(zip(legal, tensors, strict=True))
    )
