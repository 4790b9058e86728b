import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from kerf.nets.speedups import sped_up
from tests.helpers import chain, noise, randomised
from tests.nets.test_kernels import net_of


class Standardised(layers.Conv2D):
    def call(self, x):
        return self.convolution_op(x, self.kernel - keras.ops.mean(self.kernel))


STRIDED = {
    "plain": ((7, 6, 4), lambda: layers.Conv2D(3, 1, 2, "same", activation="relu")),
    "unequal": ((7, 6, 4), lambda: layers.Conv2D(3, 1, (1, 3))),
    "causal": ((7, 4), lambda: layers.Conv1D(3, 1, 2, "causal")),
    "3d": ((5, 4, 3, 4), lambda: layers.Conv3D(3, 1, (2, 1, 2))),
    "grouped": ((7, 6, 4), lambda: layers.Conv2D(4, 1, 2, groups=2)),
    "depthwise": ((7, 6, 4), lambda: layers.DepthwiseConv2D(1, 2)),
    "separable": ((7, 4), lambda: layers.SeparableConv1D(3, 1, 2)),
    "transposed": ((3, 4, 2), lambda: layers.Conv2DTranspose(3, 1, (2, 3), "same")),
    "padded": ((3, 2), lambda: layers.Conv1DTranspose(3, 1, 3, output_padding=1)),
    "subclass": ((7, 6, 4), lambda: Standardised(3, 1, 2)),
    "recurrent": ((2, 7, 4), lambda: layers.ConvLSTM1D(3, 1, 2)),
    "wrapped": ((2, 7, 4), lambda: layers.TimeDistributed(layers.Conv1D(3, 1, 2))),
}


def traced(net):
    """The outputs with their gradients, and the largest stride of any filter gradient."""

    def gradients(x):
        with tf.GradientTape() as tape:
            (output,) = net([x], training=True)
            loss = tf.reduce_sum(output**2)
        return output, *tape.gradient(loss, [w.value for w in net.model.trainable_weights])

    function = tf.function(gradients, autograph=False).get_concrete_function(*net.specs)
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return function, max(max(n.attr["strides"].list.i) for n in nodes if "BackpropFilter" in n.op)


@pytest.mark.parametrize("name", STRIDED)
def test_no_filter_gradient_of_a_1x1_convolution_has_a_stride(name):
    shape, make = STRIDED[name]
    x = noise(2, *shape)
    net = net_of(randomised(chain(shape, make())), x)
    assert traced(net)[1] > 1  # This graph is only looked at, since running it may crash.
    with sped_up(net, "float32"):
        function, stride = traced(net)
    assert stride == 1
    np.testing.assert_allclose(function(x)[0], net([x])[0], atol=1e-5)


def test_the_gradient_that_crashed_is_right():
    x = noise(4, 60, 60, 8)
    net = net_of(chain((60, 60, 8), layers.Conv2D(16, 1, 2, use_bias=False)), x)
    with sped_up(net, "float32"):
        output, gradient = traced(net)[0](x)
    by_hand = 2 * np.einsum("nhwi,nhwo->io", x[:, ::2, ::2], output)
    np.testing.assert_allclose(gradient[0, 0], by_hand, atol=0.05)
