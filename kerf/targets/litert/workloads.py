"""One kernel runs by itself in LiteRT, so that it can be timed."""

from collections.abc import Callable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from kerf.core.quantized import FLOAT_BITS
from kerf.core.workload import Workload
from kerf.targets.litert.integer import blocks
from kerf.targets.litert.integer.dynamic import DynamicLayers
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.litert.integer.weights import IntegerKernel
from kerf.utils.arrays import Array


def in_litert(load: Workload, batch: int, threads: int) -> Callable[[], object]:
    """Write a file of one op directly, which takes a millisecond. The converter takes seconds."""
    if load.block_density < 1:
        return _in_blocks(load, batch, threads)
    add_convolution(file := File(), load, batch)
    values = np.ones(load.shapes(batch)[0], np.int8 if load.bits < FLOAT_BITS else np.float32)
    return _running(file, values, threads)


def add_convolution(file: File, load: Workload, batch: int, spread: float = 0) -> Any:
    """Add the op with four tensors of its own. Its weights are ones, or random with this spread."""
    inputs, window, outputs = load.shapes(batch)
    kernel = (1, *window, load.outputs) if load.depthwise else (load.outputs, *window, load.inputs)
    (graph,), kinds, tensors = file.model.subgraphs, [Type.FLOAT32] * 4, []
    if load.bits < FLOAT_BITS:
        kinds = [Type.INT8, Type.INT4 if load.bits <= 4 else Type.INT8, Type.INT32, Type.INT8]
    rng = np.random.default_rng(len(graph.tensors))
    for place, shape in enumerate((inputs, kernel, (load.outputs,), outputs)):
        constant, axis = place in (1, 2), 3 if place == 1 and load.depthwise else 0
        scales, values = (np.ones(load.outputs), np.ones(shape)) if constant else (1.0, None)
        values = (
            rng.normal(0, spread, shape).round().clip(-127, 127) if constant and spread else values
        )
        like = schema.TensorT(list(shape))
        tensors.append(file.add_tensor(graph, like, kinds[place], scales, 0, axis, values))
    name, options = "CONV_2D", schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1)
    if load.depthwise:
        name = "DEPTHWISE_CONV_2D"
        options = schema.DepthwiseConv2DOptionsT(schema.Padding.VALID, 1, 1, 1)
    graph.operators.append(file.operator(name, tensors[:3], tensors[3:], options))
    return graph.operators[-1]


def _in_blocks(load: Workload, batch: int, threads: int) -> Callable[[], object]:
    file, rows = File(), batch * load.positions
    (graph,), shape = file.model.subgraphs, (load.outputs, load.inputs)
    for each in ((rows, load.inputs), shape, (0,), (rows, load.outputs)):
        file.add_tensor(graph, schema.TensorT(list(each)), Type.FLOAT32, [])
    ones = blocks.as_blocks(np.ones(shape, np.int8))
    kept = np.random.default_rng(0).random((*ones.shape[:2], 1)) < load.block_density
    kept[0, 0] = True
    values = (ones * kept).reshape(load.outputs, -1)[:, : load.inputs]
    kernel = IntegerKernel(values, np.ones(load.outputs), 0)
    operator = file.operator("FULLY_CONNECTED", [0, 1, -1], [3])
    operator.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
    operator.builtinOptions = schema.FullyConnectedOptionsT()
    before = DynamicLayers(file, graph).rewrite(operator, kernel)
    graph.operators = [*before, operator]
    return _running(file, np.ones((rows, load.inputs), np.float32), threads)


def _running(file: File, values: Array, threads: int) -> Callable[[], object]:
    """The file's first tensor is its input, and the fourth its output."""
    (graph,) = file.model.subgraphs
    graph.inputs, graph.outputs = [0], [3]
    interpreter = Interpreter(model_content=file.finished(), num_threads=threads)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, values)
    return interpreter.invoke
