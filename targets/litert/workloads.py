"""One kernel runs by itself in LiteRT, so that it can be timed."""

from collections.abc import Callable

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
    inputs, window, outputs = load.shapes(batch)
    kernel = (1, *window, load.outputs) if load.depthwise else (load.outputs, *window, load.inputs)
    file, integer, kinds = File(), load.bits < FLOAT_BITS, [Type.FLOAT32] * 4
    if integer:
        kinds = [Type.INT8, Type.INT4 if load.bits <= 4 else Type.INT8, Type.INT32, Type.INT8]
    (graph,) = file.model.subgraphs
    for place, shape in enumerate((inputs, kernel, (load.outputs,), outputs)):
        constant, axis = place in (1, 2), 3 if place == 1 and load.depthwise else 0
        scales, values = (np.ones(load.outputs), np.ones(shape)) if constant else (1.0, None)
        file.add_tensor(graph, schema.TensorT(list(shape)), kinds[place], scales, 0, axis, values)
    operator = file.operator("DEPTHWISE_CONV_2D" if load.depthwise else "CONV_2D", [0, 1, 2], [3])
    if load.depthwise:
        operator.builtinOptionsType = schema.BuiltinOptions.DepthwiseConv2DOptions
        operator.builtinOptions = schema.DepthwiseConv2DOptionsT(schema.Padding.VALID, 1, 1, 1)
    else:
        operator.builtinOptionsType = schema.BuiltinOptions.Conv2DOptions
        operator.builtinOptions = schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1)
    graph.operators = [operator]
    return _running(file, np.ones(inputs, np.int8 if integer else np.float32), threads)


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
