"""One convolution runs by itself in LiteRT, so that it can be timed."""

import math
from collections.abc import Callable

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from kerf.core.quantized import FLOAT_BITS
from kerf.core.workload import Workload
from kerf.targets.litert.integer.flatbuffer import Type, serialised, stored


def in_litert(load: Workload, batch: int, threads: int) -> Callable[[], object]:
    """Writing the one-op file directly takes a millisecond; the converter takes seconds."""
    given, window, made = load.shapes(batch)
    kernel = (1, *window, load.outputs) if load.depthwise else (load.outputs, *window, load.inputs)
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs, model.buffers, graph.tensors = (
        3,
        [graph],
        [schema.BufferT()],
        [],
    )
    shapes, integer = (given, kernel, (load.outputs,), made), load.bits < FLOAT_BITS
    kinds = [Type.FLOAT32] * 4
    if integer:
        kinds = [Type.INT8, Type.INT4 if load.bits <= 4 else Type.INT8, Type.INT32, Type.INT8]
    for place, (shape, kind) in enumerate(zip(shapes, kinds, strict=True)):
        tensor, constant = schema.TensorT(), place in (1, 2)
        tensor.shape, tensor.type = list(shape), kind
        if constant:
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            ones = np.ones(math.prod(shape), np.float32)
            model.buffers[-1].data = stored(ones, kind) if integer else ones.view(np.uint8)
        if integer:
            tensor.quantization = numbers = schema.QuantizationParametersT()
            numbers.scale = np.ones(load.outputs if constant else 1, np.float32)
            numbers.zeroPoint = np.zeros(len(numbers.scale), np.int64)
            numbers.quantizedDimension = 3 if place == 1 and load.depthwise else 0
        graph.tensors.append(tensor)
    code, operator = schema.OperatorCodeT(), schema.OperatorT()
    if load.depthwise:
        code.builtinCode = schema.BuiltinOperator.DEPTHWISE_CONV_2D
        operator.builtinOptionsType = schema.BuiltinOptions.DepthwiseConv2DOptions
        options = schema.DepthwiseConv2DOptionsT()
        options.depthMultiplier = 1
    else:
        code.builtinCode = schema.BuiltinOperator.CONV_2D
        operator.builtinOptionsType = schema.BuiltinOptions.Conv2DOptions
        options = schema.Conv2DOptionsT()
    code.deprecatedBuiltinCode = code.builtinCode
    options.padding, options.strideH, options.strideW = schema.Padding.VALID, 1, 1
    operator.inputs, operator.outputs, operator.builtinOptions = [0, 1, 2], [3], options
    model.operatorCodes, graph.operators, graph.inputs, graph.outputs = [code], [operator], [0], [3]
    interpreter = Interpreter(model_content=serialised(model), num_threads=threads)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.ones(given, np.int8 if integer else np.float32))
    return interpreter.invoke
