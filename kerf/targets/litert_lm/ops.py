"""One subgraph of a .tflite file is written op by op."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.utils.arrays import Array

_OPTIONS = {x.upper(): getattr(schema, f"{x}OptionsT") for x in ("Add", "Sub", "Mul", "Div")}


class Ops:
    """Tensors are numbers. Wherever an op takes one, a float or an array is made a constant."""

    def __init__(self, file: File, buffers: dict[bytes, int]) -> None:
        """The subgraphs of a file share their constants through `buffers`."""
        self.file, self.graph, self._buffers = file, schema.SubGraphT([], [], [], []), buffers
        self._constants: dict[tuple[bytes, tuple[int, ...]], int] = {}

    def shape(self, tensor: int) -> list[int]:
        return list(self.graph.tensors[tensor].shape)

    def tensor(self, shape: Sequence[int], kind: int = Type.FLOAT32) -> int:
        return self.file.append(self.graph, schema.TensorT(list(shape), kind), None)

    def constant(self, given: Any, dtype: str = "<f4") -> int:
        values: Array = np.asarray(given, dtype)
        key = dtype.encode() + values.tobytes()
        if key not in self._buffers:
            self._buffers[key] = len(self.file.model.buffers)
            self.file.model.buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), "u1")))
        if (key, values.shape) not in self._constants:
            made = self.tensor(values.shape, Type.FLOAT32 if dtype == "<f4" else Type.INT32)
            self.graph.tensors[made].buffer = self._buffers[key]
            self._constants[key, values.shape] = made
        return self._constants[key, values.shape]

    def integers(self, values: Any) -> int:
        return self.constant(values, "<i4")

    def op(
        self,
        name: str,
        inputs: Sequence[int],
        shape: Sequence[int] | None = None,
        options: Any = None,
        kind: int = Type.FLOAT32,
    ) -> int:
        """Without a `shape`, the result has that of the first input."""
        made = self.tensor(self.shape(inputs[0]) if shape is None else shape, kind)
        self.graph.operators.append(self.file.operator(name, [*inputs], [made], options))
        return made

    def binary(self, name: str, *operands: Any) -> int:
        inputs = [x if type(x) is int else self.constant(x) for x in operands]
        shape = np.broadcast_shapes(*map(self.shape, inputs))
        return self.op(name, inputs, shape, _OPTIONS[name]() if name in _OPTIONS else None)

    def add(self, first: int, second: Any) -> int:
        return self.binary("ADD", first, second)

    def times(self, first: int, second: Any) -> int:
        return self.binary("MUL", first, second)

    def reshape(self, x: int, sizes: Sequence[int]) -> int:
        """The size that follows the number of tokens is -1, so that the graph takes any number."""
        left = math.prod(self.shape(x)) // -math.prod(sizes)
        shape = [left if size < 0 else size for size in sizes]
        return self.op("RESHAPE", [x, self.integers(sizes)], shape, kind=self.graph.tensors[x].type)

    def transpose(self, x: int, order: Sequence[int]) -> int:
        return self.op("TRANSPOSE", [x, self.integers(order)], [self.shape(x)[i] for i in order])

    def reduce(self, name: str, x: int, axis: int = -1) -> int:
        shape = self.shape(x)
        shape[axis], axes = 1, self.integers([axis % len(shape)])
        return self.op(name, [x, axes], shape, schema.ReducerOptionsT(keepDims=True))

    def join(self, parts: Sequence[int], axis: int) -> int:
        if len(parts) == 1:
            return parts[0]
        shape = self.shape(parts[0])
        shape[axis] = sum(self.shape(part)[axis] for part in parts)
        options = schema.ConcatenationOptionsT(axis % len(shape))
        return self.op("CONCATENATION", parts, shape, options, self.graph.tensors[parts[0]].type)

    def halves(self, x: int, axis: int) -> list[int]:
        shape = self.shape(x)
        shape[axis] //= 2
        made, inputs = [self.tensor(shape) for _ in range(2)], [self.integers(axis % len(shape)), x]
        self.graph.operators.append(
            self.file.operator("SPLIT", inputs, made, schema.SplitOptionsT(2))
        )
        return made

    def capped(self, x: int, cap: float | None) -> int:
        return self.times(self.op("TANH", [self.times(x, 1 / cap)]), float(cap)) if cap else x

    def keep_only(self, outputs: Sequence[int]) -> None:
        """Make these the outputs, and drop the ops that they don't need."""
        needed, kept = set(outputs), []
        for operator in reversed(self.graph.operators):
            if needed.intersection(operator.outputs):
                needed.update(operator.inputs)
                kept.append(operator)
        self.graph.operators, self.graph.outputs = kept[::-1], [*outputs]
