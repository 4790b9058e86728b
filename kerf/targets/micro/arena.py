"""A file's ops are ordered and its tensors placed, so that TFLite Micro's arena is small.

The interpreter unpacks an int4 kernel into the arena before it runs the op. Where that would raise
the peak, the op is cut along its outputs into slices that are unpacked one after another.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kerf.core.memory import Dataflow, Op
from kerf.targets.litert.integer.flatbuffer import File, Type, dtype_of
from kerf.targets.micro import Micro
from kerf.targets.micro.operators import split_concatenations

_PLAN = "OfflineMemoryAllocation"
_ALIGNMENT = 16
_IN_PLACE = {"ADD", "LOGISTIC", "MUL", "RELU", "RELU6", "RESHAPE", "SUB", "TANH"}
"""Each value of their output depends only on the inputs' values at the same place."""
_LEVELS = 12
"""This many peaks are tried, from that with whole kernels down to that with none."""


def arrangements(content: bytes) -> Iterator[bytes]:
    """Yield the file with a memory plan, and then with ever more slices and a lower peak."""
    file = File(content)
    if len(file.model.subgraphs) > 1:  # A loop's tensors are left to the interpreter's planner.
        yield content
        return
    graph = file.model.subgraphs[0]
    flow = _dataflow(file)
    order = flow.best_order()
    needs = dict(zip(order, flow.reordered(order).live_bytes(), strict=True))
    sizes = {i: op.scratch for i, op in enumerate(flow.ops) if _can_slice(file, graph.operators[i])}
    floor = max(need - sizes.get(index, 0) for index, need in needs.items())
    seen = []
    for peak in np.linspace(max(needs.values()), floor, _LEVELS):
        room = {i: max(peak - needs[i] + size, Micro.least_slice) for i, size in sizes.items()}
        slices = {i: math.ceil(size / room[i]) for i, size in sizes.items() if size > room[i]}
        if slices not in seen:
            seen.append(slices)
            yield _planned(_sliced(File(content), slices))


def _dataflow(file: File) -> Dataflow:
    graph = file.model.subgraphs[0]
    computed = {*map(int, graph.inputs), *(int(t) for op in graph.operators for t in op.outputs)}

    def size(tensor: Any, each: int) -> int:
        return _ALIGNMENT * math.ceil(math.prod(map(int, tensor.shape)) * each / _ALIGNMENT)

    def op(operator: Any) -> Op:
        read = [graph.tensors[tensor] for tensor in operator.inputs if tensor >= 0]
        scratch = sum(size(tensor, 1) for tensor in read if tensor.type == Type.INT4)
        inputs = tuple(int(tensor) for tensor in operator.inputs if tensor in computed)
        return Op(inputs, (*map(int, operator.outputs),), file.name(operator) in _IN_PLACE, scratch)

    sizes = {t: size(graph.tensors[t], dtype_of(graph.tensors[t]).itemsize) for t in computed}
    return Dataflow([*map(op, graph.operators)], sizes, {*map(int, graph.outputs)})


def _planned(file: File) -> bytes:
    file.drop_unused_tensors()
    graph, flow = file.model.subgraphs[0], _dataflow(file)
    order = flow.best_order()
    graph.operators = [graph.operators[index] for index in order]
    offsets, count = flow.reordered(order).offsets(), len(graph.tensors)
    # The header has the format's version and the numbers of graphs and tensors. -1 is no place.
    plan = np.array([0, 1, count, *(offsets.get(tensor, -1) for tensor in range(count))], "<i4")
    return file.finished({_PLAN: plan.tobytes()})


def _can_slice(file: File, operator: Any) -> bool:
    graph = file.model.subgraphs[0]
    if file.name(operator) not in ("CONV_2D", "FULLY_CONNECTED"):
        return False
    data, kernel = (graph.tensors[tensor] for tensor in operator.inputs[:2])
    if kernel.type != Type.INT4:
        return False
    shared = sum(operator.inputs[1] in other.inputs for other in graph.operators) > 1
    grouped = len(kernel.shape) == 4 and kernel.shape[-1] != data.shape[-1]
    return not shared and not grouped


def _sliced(file: File, slices: Mapping[int, int]) -> File:
    graph, operators = file.model.subgraphs[0], []
    for index, operator in enumerate(graph.operators):
        whole = graph.tensors[operator.outputs[0]]
        if (count := min(slices.get(index, 1), whole.shape[-1]) if index in slices else 1) == 1:
            operators.append(operator)
            continue
        parts = [
            _slice(file, operator, x) for x in np.array_split(np.arange(whole.shape[-1]), count)
        ]
        options = schema.ConcatenationOptionsT(len(whole.shape) - 1)
        inputs = [p.outputs[0] for p in parts]
        operators += [*parts, file.operator("CONCATENATION", inputs, operator.outputs, options)]
    graph.operators = operators
    return split_concatenations(file)


def _slice(file: File, operator: Any, outputs: Any) -> Any:
    """Return the op that computes these of a product's outputs."""
    graph, part = file.model.subgraphs[0], copy.copy(operator)

    def constant(index: int) -> int:
        if index < 0:
            return index
        values, scales = file.values(tensor := graph.tensors[index]), tensor.quantization.scale
        assert values is not None
        like, scales = schema.TensorT(list(values[outputs].shape)), scales[outputs % len(scales)]
        scales = scales[:1] if len(tensor.quantization.scale) == 1 else scales
        return file.add_tensor(graph, like, tensor.type, scales, values=values[outputs])

    part.inputs = [operator.inputs[0], *map(constant, operator.inputs[1:])]
    part.outputs = [file.add_part(graph, operator.outputs[0], -1, len(outputs))]
    return part
