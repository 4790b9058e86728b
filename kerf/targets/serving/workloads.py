"""One kernel runs by itself in a TensorFlow session, so that it can be timed."""

from functools import partial

import tensorflow as tf

from kerf.core.quantized import FLOAT_BITS
from kerf.core.workload import Workload
from kerf.targets.serving import onednn_ops
from kerf.targets.serving.session import session_config
from kerf.targets.serving.timing_process import Runner
from kerf.targets.serving.x86 import NARROWEST_CONVOLUTION


def in_tensorflow(load: Workload, batch: int, threads: int) -> Runner:
    input_shape, window, _ = load.shapes(batch)
    shape = (*window, load.inputs, 1 if load.depthwise else load.outputs)
    wide = load.taps == 1 or min(load.inputs, load.outputs) >= NARROWEST_CONVOLUTION
    integer = load.bits < FLOAT_BITS and wide and not load.depthwise
    if integer and load.taps == 1:
        input_shape, shape = (batch * load.positions, load.inputs), shape[2:]
    with tf.Graph().as_default() as graph:
        # Variables, because the graph optimizer would work out a product of constants beforehand.
        x = tf.Variable(tf.ones(input_shape))
        kernel = tf.Variable(tf.ones(shape, tf.int8 if integer else tf.float32))
        if integer:
            counts, step, low = onednn_ops.rounded(x, range(1, len(input_shape)))
            multiply = onednn_ops.matmul if load.taps == 1 else onednn_ops.convolve
            output = multiply(counts, kernel) * step + low
        else:
            convolve = tf.nn.depthwise_conv2d if load.depthwise else tf.nn.conv2d
            output = convolve(x, kernel, [1, 1, 1, 1], "VALID")
        first = output[(0,) * len(input_shape)]
    session = tf.compat.v1.Session(graph=graph, config=session_config(threads))
    session.run([x.initializer, kernel.initializer])
    return partial(session.run, first)
