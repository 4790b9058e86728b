import keras
import numpy as np
import pytest
from keras import layers

from kerf.core.data import Samples
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.nets.profile import profile
from kerf.nets.speedups import sped_up
from tests.helpers import chain, noise, randomised


def net_of(model, x):
    return Net.of(model, Samples({"": x}, {}, np.arange(len(x))))


LINEAR = {
    "dense": ((5, 6), lambda: layers.Dense(4)),
    "einsum": ((5, 6), lambda: layers.EinsumDense("abc,cde->abde", (5, 2, 3), bias_axes="de")),
    "einsum-two-inputs": (
        (5, 2, 3),
        lambda: layers.EinsumDense("abcd,cde->abe", (5, 4), bias_axes="e"),
    ),
    "einsum-ellipsis": ((5, 6), lambda: layers.EinsumDense("...x,xy->...y", 4, bias_axes="y")),
    "causal": ((9, 3), lambda: layers.Conv1D(4, 3, padding="causal", dilation_rate=2)),
    "strided": ((8, 7, 3), lambda: layers.Conv2D(4, (3, 2), 2, "same")),
    "grouped": ((6, 6, 4), lambda: layers.Conv2D(6, 3, groups=2)),
    "3d": ((4, 5, 4, 2), lambda: layers.Conv3D(3, 2, padding="same")),
    "depthwise": ((7, 7, 3), lambda: layers.DepthwiseConv2D(3, 2, "same", depth_multiplier=2)),
    "separable": ((9, 3), lambda: layers.SeparableConv1D(4, 3, depth_multiplier=2)),
    "transposed-same": ((4, 5, 3), lambda: layers.Conv2DTranspose(2, 3, 2, "same")),
    "transposed-valid": ((4, 3), lambda: layers.Conv1DTranspose(2, 4, 3)),
    "transposed-gappy": ((3, 3, 3, 2), lambda: layers.Conv3DTranspose(2, 1, 2, "same")),
}


@pytest.mark.parametrize("name", LINEAR)
def test_rows_times_the_matrix_is_what_the_layer_computes(name):
    shape, make = LINEAR[name]
    x = noise(3, *shape)
    net = net_of(randomised(chain(shape, make())), x)
    kernel = find_kernels(net)[0][-1]
    product = (kernel.rows(x) @ kernel.matrix()).transpose(1, 0, 2)
    wanted = net([x])[0].numpy()
    np.testing.assert_allclose(
        product.reshape(wanted.shape) + kernel.bias.numpy(), wanted, atol=1e-4
    )
    np.testing.assert_array_equal(kernel.from_matrix(kernel.matrix()), kernel.variable)


def test_the_rows_of_a_recurrent_kernel_are_the_states():
    x = noise(3, 5, 2)
    net = net_of(chain((5, 2), layers.GRU(4)), x)
    recurrent = find_kernels(net)[0][1]
    np.testing.assert_allclose(recurrent.rows(x)[0, 4::5], net([x])[0], atol=1e-6)


def test_flops_match_a_count_by_hand():
    shared = layers.Dense(4)
    model = chain(
        (8, 8, 3),
        layers.Conv2D(4, 3, 2, "same"),
        layers.DepthwiseConv2D(3),
        layers.Conv2DTranspose(4, 2, 2),
    )
    model = keras.Model(model.inputs[0], shared(shared(model.outputs[0])))
    x = noise(2, 8, 8, 3)
    by_hand = 16 * 27 * 4 + 4 * 9 * 4 + 4 * 4 * 16 + 2 * 16 * 16
    assert profile(net_of(model, x), [x]).flops == 2 * by_hand


def test_fused_batch_norm_trains_like_the_stock_layer():
    x = noise(6, 5, 5, 3)
    model = randomised(
        chain((5, 5, 3), layers.Conv2D(4, 3), layers.BatchNormalization(momentum=0.5))
    )
    stock, fused = net_of(model, x), net_of(model, x)
    with sped_up(fused, "float32"):
        output = fused([x], training=True)[0]
    np.testing.assert_allclose(output, stock([x], training=True)[0], atol=1e-4)
    for ours, theirs in zip(fused.model.weights, stock.model.weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_bfloat16_leaves_no_trace_on_the_model(convnet, digits):
    net = net_of(convnet, digits[0])
    with sped_up(net, "bfloat16"):
        assert net.layers["inner"].compute_dtype == "bfloat16"
    assert {layer.compute_dtype for layer in net.model.layers} == {"float32"}
    assert not any("call" in vars(layer) for layer in net.model.layers)
