"""oneDNN's integer kernels multiply unsigned activations by signed weights, exactly.

The op is named by its kernel. Its public name stands for an op that does nothing wherever
TensorFlow leaves oneDNN off, as it does without VNNI. This one runs on any x86 build, and a build
that lacks it can't load the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

PEAK = 127
"""Activations have 7 bits. Without VNNI, pairs of products are summed in 16 bits and saturate."""
_OP = "_MklQuantizedConv2D"
_UNIT_RANGES = (0.0, 255.0, -127.0, 127.0)
"""Under these ranges of activations and of weights, both have a scale of 1."""
_TINY = 1e-30
"""This keeps the step of a constant row from being zero."""
_CHECKED_INPUTS = 64
"""These fill one vector of AVX-512."""

Multiply = Callable[[Any, Any], Any]
"""This takes uint8 activations and an int8 kernel, and gives the sums as floats."""


def are_registered() -> bool:
    try:
        with tf.Graph().as_default():
            check()
    except tf.errors.NotFoundError:
        return False
    return True


def rounded(values: Any, axes: Sequence[int]) -> tuple[Any, Any, Any]:
    """Return uint8 counts, their step and their start. Each sample has a range of its own."""
    low = tf.reduce_min(values, axes, keepdims=True)
    step = (tf.reduce_max(values, axes, keepdims=True) - low) * (1 / PEAK) + _TINY
    return tf.cast((values - (low - 0.5 * step)) * tf.math.reciprocal(step), tf.uint8), step, low


def matmul(counts: Any, kernel: Any) -> Any:
    """The rows are one column of an image, under a kernel of 1 by 1.

    On AVX2, oneDNN's own integer matrix product can be a plain loop, which is hundreds of times
    as slow as floats.
    """
    sums = convolve(
        tf.reshape(counts, [1, -1, 1, kernel.shape[0]]), tf.reshape(kernel, [1, 1, *kernel.shape])
    )
    return tf.reshape(sums, [-1, kernel.shape[1]])


def convolve(counts: Any, kernel: Any, strides: Sequence[int] = (1, 1)) -> Any:
    value = tf.compat.v1.AttrValue
    types = {"Tinput": tf.quint8, "Tfilter": tf.qint8, "out_type": tf.qint32}
    attributes = {key: value(type=dtype.as_datatype_enum) for key, dtype in types.items()}
    attributes |= {"strides": value(list={"i": [1, *strides, 1]}), "padding": value(s=b"VALID")}
    attributes["_kernel"] = value(s=b"QuantizedMklOp")
    inputs = [tf.bitcast(counts, tf.quint8), tf.bitcast(kernel, tf.qint8)]
    inputs += [tf.constant(end) for end in _UNIT_RANGES]
    graph = tf.compat.v1.get_default_graph()
    op = graph.create_op(_OP, inputs, attrs=attributes, name=_OP.lstrip("_"))
    return tf.cast(tf.bitcast(op.outputs[0], tf.int32), tf.float32)


def check() -> Any:
    """Return an op that fails unless the kernel runs, and sums the largest products rightly."""
    counts = tf.constant(np.full((1, _CHECKED_INPUTS), PEAK + 1, np.uint8))
    kernel = tf.constant(np.full((_CHECKED_INPUTS, 1), 127, np.int8))
    right = tf.reduce_all(tf.equal(matmul(counts, kernel), _CHECKED_INPUTS * (PEAK + 1) * 127))
    advice = "oneDNN's integer kernels don't work here. Export with --serving_runtime portable."
    return tf.raw_ops.Assert(condition=right, data=[advice])
