import keras
import numpy as np
import pytest
from keras import layers, ops

import kerf
from kerf.core.data import Samples
from kerf.nets.channels.coupling import Coupling
from kerf.nets.channels.masking import ChannelMasker
from kerf.nets.net import Net
from kerf.nets.tree import hooked
from tests.helpers import chain, noise, randomised
from tests.random_graphs import random_model


def coupled(model):
    net = Net.of(randomised(model), Samples({}, {}, np.arange(0)))
    return net, Coupling(net, {})


def sizes(coupling):
    return {group.name: len(group.channels) for group in coupling.groups}


def check_the_cut_equals_the_masked(net, coupling, seed=0):
    rng = np.random.default_rng(seed)
    keep = np.ones(coupling.size, dtype=bool)
    for group in coupling.groups:
        keep[rng.permutation(group.channels)[rng.integers(1, len(group.channels)) :]] = False
    inputs = [noise(3, *port.shape) for port in net.inputs]
    cut, masked = coupling.cut(net, keep), net.copy()
    masker = ChannelMasker(coupling, masked)
    masker.mask(keep)
    with hooked(masker.hooks):
        wanted = masked(inputs)
    for ours, theirs, original in zip(cut(inputs), wanted, net(inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())
        assert ours.shape == original.shape
    assert cut.model.count_params() < net.model.count_params()
    assert [type(x) for x in cut.layers.values()] == [type(x) for x in net.layers.values()]
    return cut


@pytest.mark.parametrize("seed", range(32))
def test_a_cut_graph_equals_the_original_with_those_channels_masked(seed, tmp_path):
    net, coupling = coupled(random_model(seed))
    assert all("Cumsum" in why or "outputs of" in why for why in coupling.pinned.values())
    cut = check_the_cut_equals_the_masked(net, coupling, seed)
    if seed < 16:
        cut.model.save(tmp_path / "cut.keras")
        loaded = cut.with_model(keras.saving.load_model(tmp_path / "cut.keras"))
        inputs = [noise(2, *port.shape) for port in net.inputs]
        np.testing.assert_allclose(loaded(inputs)[0], cut(inputs)[0], atol=1e-5)


def test_the_cut_of_a_tiny_net_matches_one_by_hand():
    net, coupling = coupled(chain((2,), layers.Dense(3, "relu", name="a"), layers.Dense(1)))
    keep = np.ones(coupling.size, dtype=bool)
    keep[coupling.groups[0].channels[1]] = False
    w1, b1, w2, b2 = net.model.get_weights()
    for got, wanted in zip(
        coupling.cut(net, keep).model.get_weights(), (w1[:, ::2], b1[::2], w2[::2], b2), strict=True
    ):
        np.testing.assert_array_equal(got, wanted)


def test_a_residual_stream_is_one_group(convnet):
    net = Net.of(convnet, Samples({}, {}, np.arange(0)))
    assert sizes(Coupling(net, {})) == {"stem": 16, "inner": 16}


class Gain(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight((shape[-1],))

    def call(self, x):
        return x * self.gain


class Project(layers.Layer):
    def __init__(self, size, **options):
        super().__init__(**options)
        self.size = size

    def build(self, shape):
        self.matrix = self.add_weight((self.size, shape[-1]))

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.matrix))


class Reversed(layers.ReLU):
    def call(self, x):
        return x[..., ::-1]


@pytest.mark.parametrize(
    "obstacle",
    [
        lambda x: Reversed()(x),
        lambda x: layers.Lambda(lambda t: t * 2)(x),
        lambda x: layers.Activation("softmax")(x),
        lambda x: layers.Softmax()(x),
        lambda x: x * np.arange(6, dtype="float32"),
        lambda x: x - ops.mean(x, axis=-1, keepdims=True),
        lambda x: x[:, ::2],
        lambda x: ops.pad(x, ((0, 0), (1, 1))),
    ],
)
def test_channels_that_meet_an_obstacle_stay_whole_and_the_rest_is_cut(obstacle):
    given = keras.Input((4,))
    x = obstacle(layers.Dense(6, name="held")(given))
    net, coupling = coupled(keras.Model(given, layers.Dense(2)(layers.Dense(5, name="free")(x))))
    assert sizes(coupling) == {"free": 5}
    assert "they pass through" in coupling.pinned["held"]
    check_the_cut_equals_the_masked(net, coupling)


def test_registered_layers_are_cut():
    model = chain(
        (4,), layers.Dense(6, name="first"), Gain(), Project(5, name="own"), layers.Dense(2)
    )
    assert sizes(coupled(model)[1]) == {}
    kerf.register_layer(Gain, inputs={"gain": 0})
    kerf.register_layer(Project, inputs={"matrix": 1}, outputs={"matrix": 0}, width="size")
    net, coupling = coupled(model)
    assert sizes(coupling) == {"first": 6, "own": 5}
    check_the_cut_equals_the_masked(net, coupling)


def test_a_recurrent_layer_loses_inputs_but_no_state():
    net, coupling = coupled(
        chain(
            (5, 3),
            layers.Conv1D(6, 2, name="conv"),
            layers.Bidirectional(layers.GRU(4)),
            layers.Dense(2),
        )
    )
    assert sizes(coupling) == {"conv": 6}
    check_the_cut_equals_the_masked(net, coupling)
