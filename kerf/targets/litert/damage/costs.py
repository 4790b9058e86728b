"""Some ops of a file have their own bytes, and are timed as a file of their own."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from kerf.core.quantized import bits_used
from kerf.targets.litert.integer.flatbuffer import File, dtype_of
from kerf.targets.litert.integer.ops import PRODUCTS
from kerf.targets.litert.ports import affine_of
from kerf.targets.litert.running import encoded
from kerf.targets.timing import fastest
from kerf.utils.arrays import Array

_WITH_KERNELS = {*PRODUCTS, "EMBEDDING_LOOKUP", "GATHER", "BATCH_MATMUL"}
_PRUNED = 0.2


def _constants(file: File, operators: Sequence[Any]) -> list[Any]:
    read = {int(tensor) for operator in operators for tensor in operator.inputs} - {-1}
    tensors = (file.model.subgraphs[0].tensors[number] for number in read)
    return [tensor for tensor in tensors if _size(file, tensor)]


def _size(file: File, tensor: Any) -> int:
    data = file.model.buffers[tensor.buffer].data
    return 0 if data is None else len(data)


def stored_bytes(file: File, operators: Sequence[Any], counted: set[int]) -> int:
    """Count the constants and their scales. `counted` has the buffers that other ops have had."""
    total = 0
    for tensor in (each for each in _constants(file, operators) if each.buffer not in counted):
        counted.add(tensor.buffer)
        numbers = tensor.quantization
        total += _size(file, tensor) + (numbers.scale.nbytes if affine_of(tensor)[0] else 0)
        if numbers and numbers.details:
            total += _size(file, file.model.subgraphs[0].tensors[numbers.details.scales])
    return total


def kernel_form(file: File, operators: Sequence[Any]) -> tuple[int | None, bool]:
    """Return the bits that the largest kernel of these ops uses, and whether it is pruned."""
    has_kernel = _WITH_KERNELS.intersection(map(file.name, operators))
    largest = max(_constants(file, operators), key=lambda x: _size(file, x), default=None)
    if not has_kernel or largest is None:
        return None, False
    if largest.sparsity or (values := file.values(largest)) is None:
        return 8 * dtype_of(largest).itemsize, True
    if values.dtype != np.int8:
        return 8 * values.itemsize, bool(np.mean(values == 0) > _PRUNED)
    bits = bits_used(values)
    return bits, bits == 8 and bool(np.mean(values == 0) > _PRUNED)


def milliseconds(file: File, operators: Sequence[Any], values: Mapping[int, Array]) -> float:
    """Time the ops on one thread, on one sample's `values`. A loop can't run alone, and has NaN."""
    whole = file.model.subgraphs[0]
    made = {int(tensor) for operator in operators for tensor in operator.outputs}
    read = {int(tensor) for operator in operators for tensor in operator.inputs}
    part, graph = copy.copy(file), copy.copy(whole)
    part.model = copy.copy(file.model)
    part.model.subgraphs, part.model.signatureDefs = [graph], []
    graph.tensors, graph.operators = [*map(copy.copy, whole.tensors)], [*map(copy.copy, operators)]
    given = sorted(read.intersection(values) - made)
    graph.inputs, graph.outputs = given, sorted(made - read)
    for number in read - {-1}:
        tensor = graph.tensors[number]
        tensor.quantization = copy.deepcopy(tensor.quantization)
        tensor.shape = values[number].shape if number in given else tensor.shape
    try:
        interpreter = Interpreter(model_content=part.finished(), num_threads=1)
        interpreter.allocate_tensors()
        for number, place in zip(given, graph.inputs, strict=True):
            tensor = whole.tensors[number]
            levels = encoded(values[number], *affine_of(tensor), dtype=dtype_of(tensor))
            interpreter.set_tensor(place, levels)
        return fastest(interpreter.invoke, seconds=0.002)
    except (RuntimeError, ValueError):
        return math.nan
