"""oneDNN's integer kernels multiply unsigned activations by signed weights, exactly.

The ops are named by their kernels. Their public names stand for an op that does nothing wherever
TensorFlow leaves oneDNN off, as it does without VNNI. These run on any x86 build, and a build that
lacks them can't load the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

PEAK = 127
"""Activations have 7 bits. Without VNNI, pairs of products are summed in 16 bits and saturate."""
_TINY = 1e-30
"""This keeps the step of a constant row from being zero."""
_CHECKED_INPUTS = 64
"""These fill one vector of AVX-512."""

Multiply = Callable[[Any, Any], Any]
"""This takes uint8 activations and an int8 kernel, and gives the sums as floats."""


def are_registered() -> bool:
    try:
        with tf.Graph().as_default():
            check(matmul, 2)
    except tf.errors.NotFoundError:
        return False
    return True


def rounded(values: Any, axes: Sequence[int]) -> tuple[Any, Any, Any]:
    """Return uint8 counts, their step and their start. Each sample has a range of its own."""
    low = tf.reduce_min(values, axes, keepdims=True)
    step = (tf.reduce_max(values, axes, keepdims=True) - low) * (1 / PEAK) + _TINY
    return tf.cast((values - (low - 0.5 * step)) * tf.math.reciprocal(step), tf.uint8), step, low


def matmul(counts: Any, kernel: Any) -> Any:
    bias, unused = tf.zeros(kernel.shape[-1]), tf.constant(0.0)
    types = {"T1": tf.quint8, "T2": tf.qint8, "Tbias": tf.float32, "Toutput": tf.float32}
    inputs = [*_typed(counts, kernel), bias, *_unit_ranges(), unused, unused]
    sums = _op("_MklQuantizedMatMulWithBiasAndDequantize", inputs, types, input_quant_mode="SCALED")
    sums.set_shape((counts.shape[0], kernel.shape[-1]))
    return sums


def convolve(counts: Any, kernel: Any, strides: Sequence[int] = (1, 1)) -> Any:
    types = {"Tinput": tf.quint8, "Tfilter": tf.qint8, "out_type": tf.qint32}
    inputs = [*_typed(counts, kernel), *_unit_ranges()]
    sums = _op("_MklQuantizedConv2D", inputs, types, strides=[1, *strides, 1], padding="VALID")
    return tf.cast(tf.bitcast(sums, tf.int32), tf.float32)


def check(multiply: Multiply, rank: int) -> Any:
    """Return an op that fails unless this kernel runs, and sums the largest products rightly."""
    ones = (1,) * (rank - 2)
    counts = tf.constant(np.full((1, *ones, _CHECKED_INPUTS), PEAK + 1, np.uint8))
    kernel = tf.constant(np.full((*ones, _CHECKED_INPUTS, 1), 127, np.int8))
    right = tf.reduce_all(tf.equal(multiply(counts, kernel), _CHECKED_INPUTS * (PEAK + 1) * 127))
    advice = "oneDNN's integer kernels don't work here. Export with --serving_runtime portable."
    return tf.raw_ops.Assert(condition=right, data=[advice])


def _typed(counts: Any, kernel: Any) -> list[Any]:
    return [tf.bitcast(counts, tf.quint8), tf.bitcast(kernel, tf.qint8)]


def _unit_ranges() -> list[Any]:
    """Return the ranges of activations and of weights under which both have a scale of 1."""
    return [tf.constant(end) for end in (0.0, 255.0, -127.0, 127.0)]


def _op(name: str, inputs: list[Any], types: dict[str, Any], **others: Any) -> Any:
    value = tf.compat.v1.AttrValue
    attributes = {key: value(type=dtype.as_datatype_enum) for key, dtype in types.items()}
    for key, each in {**others, "_kernel": "QuantizedMklOp"}.items():
        attributes[key] = (
            value(s=each.encode()) if isinstance(each, str) else value(list={"i": each})
        )
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op(name, inputs, attrs=attributes, name=name.lstrip("_")).outputs[0]
