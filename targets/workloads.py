"""Runs one convolution by itself in each runtime, so that it can be timed."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from kerf.core.quantized import FLOAT_BITS
from kerf.core.workload import Workload
from kerf.targets.litert.integer.flatbuffer import Type, serialised, stored
from kerf.targets.serving.exporter import session_config
from kerf.targets.serving.stock_kernels import on_stock_kernels

Shape = tuple[int, int, int, int]


def _sides(area: int) -> tuple[int, int]:
    height = max(side for side in range(1, math.isqrt(area) + 1) if area % side == 0)
    return height, area // height


def _shapes(load: Workload, batch: int) -> tuple[Shape, tuple[int, int], Shape]:
    """The input, the window and the output of an unpadded convolution that does this work."""
    (height, width), (tall, wide) = _sides(load.positions), _sides(load.taps)
    given = (batch, height + tall - 1, width + wide - 1, load.inputs)
    return given, (tall, wide), (batch, height, width, load.outputs)


def in_litert(load: Workload, batch: int, threads: int) -> Callable[[], object]:
    """Writing the one-op file directly takes a millisecond; the converter takes seconds."""
    given, window, made = _shapes(load, batch)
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


def in_tensorflow(load: Workload, batch: int, threads: int) -> Callable[[], object]:
    given, window, _ = _shapes(load, batch)
    with tf.Graph().as_default() as graph:
        # Variables, because the graph optimizer would work out a product of constants beforehand.
        x = tf.Variable(tf.ones(given))
        kernel = tf.Variable(tf.ones((*window, load.inputs, 1 if load.depthwise else load.outputs)))
        convolve = tf.nn.depthwise_conv2d if load.depthwise else tf.nn.conv2d
        output = convolve(x, kernel, [1, 1, 1, 1], "VALID")[0, 0, 0, 0]
    session = tf.compat.v1.Session(graph=graph, config=session_config(threads))
    session.run([x.initializer, kernel.initializer])
    return partial(session.run, output)


RUNNERS: dict[str, Callable[[Workload, int, int], Callable[[], object]]] = {
    "litert": in_litert,
    "serving": partial(on_stock_kernels, in_tensorflow),
}
