"""One convolution runs by itself in LiteRT, so that it can be timed."""

from collections.abc import Callable

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from kerf.core.quantized import FLOAT_BITS
from kerf.core.workload import Workload
from kerf.targets.litert.integer.flatbuffer import File, Type


def in_litert(load: Workload, batch: int, threads: int) -> Callable[[], object]:
    """Write a file of one op directly, which takes a millisecond. The converter takes seconds."""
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
    graph.operators, graph.inputs, graph.outputs = [operator], [0], [3]
    interpreter = Interpreter(model_content=file.finished(), num_threads=threads)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.ones(inputs, np.int8 if integer else np.float32))
    return interpreter.invoke
