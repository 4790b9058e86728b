"""One convolution runs by itself in a TensorFlow session, so that it can be timed."""

from functools import partial

import tensorflow as tf

from kerf.core.workload import Workload
from kerf.targets.serving.stock_kernels import Runner


def in_tensorflow(load: Workload, batch: int, threads: int) -> Runner:
    input_shape, window, _ = load.shapes(batch)
    with tf.Graph().as_default() as graph:
        # Variables, because the graph optimizer would work out a product of constants beforehand.
        x = tf.Variable(tf.ones(input_shape))
        kernel = tf.Variable(tf.ones((*window, load.inputs, 1 if load.depthwise else load.outputs)))
        convolve = tf.nn.depthwise_conv2d if load.depthwise else tf.nn.conv2d
        output = convolve(x, kernel, [1, 1, 1, 1], "VALID")[0, 0, 0, 0]
    session = tf.compat.v1.Session(graph=graph, config=session_config(threads))
    session.run([x.initializer, kernel.initializer])
    return partial(session.run, output)


def session_config(threads: int | None) -> tf.compat.v1.ConfigProto:
    config = tf.compat.v1.ConfigProto()
    if threads:
        config.intra_op_parallelism_threads = threads
        config.inter_op_parallelism_threads = -1  # Run on the caller's thread.
    return config
