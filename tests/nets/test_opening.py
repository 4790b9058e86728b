import json

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerf
from kerf.nets.opening.closing import closed
from kerf.nets.opening.opener import CannotOpenError, opened
from kerf.nets.tree import weights_as_named, weights_by_path
from tests.helpers import Mystery, job_for, noise, quick, randomised


class Block(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self._self_attention = layers.MultiHeadAttention(4, 4)
        self.up, self.down = layers.Dense(32, "gelu"), layers.Dense(16)

    def call(self, x):
        positions = ops.arange(ops.shape(x)[1])
        mask = ops.expand_dims(positions, 1) >= positions
        x = x + self._self_attention(x, x, attention_mask=ops.expand_dims(mask, 0))
        return x + self.down(self.up(x))


class Encoder(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.blocks, self.head = [Block(), Block()], layers.Dense(3)

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(ops.mean(x, axis=1))


class Eager(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = layers.Dense(3)

    def call(self, x):
        return self.dense(x) @ ops.transpose(self.dense.kernel)


def built(kind, x):
    model = kind()
    model(x[:2])
    return randomised(model)


def test_a_subclassed_model_is_pruned_into_stock_layers(tmp_path):
    model = built(Encoder, x := noise(100, 5, 16))
    result = quick(model, x, learner="channel-pruned", keep_flops=0.6)
    assert result.report["after"]["flops"] <= 0.6 * result.report["before"]["flops"]
    assert "blocks_1/self_attention/heads" in result.plan.stages[0].levels
    result.model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert np.corrcoef(np.ravel(loaded(x)), np.ravel(model(x)))[0, 1] > 0.8


def test_a_free_length_stays_free_and_an_unknown_layer_stays_whole():
    given = keras.Input((None, 16))
    model = keras.Model(given, Mystery(name="mystery")(Block(name="block")(given)))
    net = opened(job_for(model, noise(40, 5, 16)).net, [noise(3, 5, 16)])
    custom = [x for x in net.model.layers if not type(x).__module__.startswith("keras.")]
    assert [type(x) for x in custom] == [Mystery] and list(net.origin.whole) == ["mystery"]
    np.testing.assert_allclose(net([x := noise(2, 9, 16)])[0], model(x), atol=1e-5)


def test_a_block_whose_branches_do_nothing_is_dropped_with_its_biases_kept(tmp_path):
    model = built(Encoder, x := noise(100, 5, 16))
    for layer in (model.blocks[1].down, model.blocks[1]._self_attention.output_dense):
        layer.kernel.assign(0 * layer.kernel)
    levels = {"blocks_1/self_attention/heads": 0, "blocks_1/up": 0}
    stage = {"learner": "channel-pruned", "options": {}, "levels": levels}
    plan = {"format": "kerf-plan", "version": 1, "stages": [stage]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    result = quick(model, x, plan=tmp_path / "plan.json")
    assert result.model.count_params() == model.count_params() - model.blocks[1].count_params()
    np.testing.assert_allclose(result.model(x), model(x), atol=1e-3)


def test_a_model_that_cannot_be_opened_says_why():
    model = built(Eager, x := noise(100, 6))
    with pytest.raises(CannotOpenError, match="weights of another layer"):
        opened(job_for(model, x).net, [x[:3]])
    for learner in ("channel-pruned", "low-rank"):
        with pytest.raises(kerf.KerfError, match=r"could not be opened.*weight-sparse"):
            quick(model, x, learner=learner)


def test_weights_keep_the_paths_that_the_first_release_stored():
    block = built(Block, noise(2, 5, 16))
    dense = [f"{layer}/{name}" for layer in ("up", "down") for name in ("kernel", "bias")]
    old = weights_as_named(block, [*(f"weight_{i}" for i in range(8)), *dense])
    assert old["weight_2"] is block._self_attention.key_dense.kernel
    assert list(map(id, old.values())) == list(map(id, weights_by_path(block).values()))


@pytest.mark.parametrize(("groups", "kind"), [(4, layers.DepthwiseConv2D), (2, layers.Conv2D)])
def test_a_convolution_with_one_channel_in_each_group_opens_as_a_depthwise_one(groups, kind):
    grouped = layers.Conv2D(8, 3, 2, groups=groups, activation="relu", name="grouped")
    model = randomised(keras.Sequential([keras.Input((6, 6, 4)), grouped]))
    net = opened(job_for(model, x := noise(40, 6, 6, 4)).net, [x[:3]])
    assert type(net.layers["grouped"]) is kind
    np.testing.assert_allclose(net.predict([x])[0], model(x), atol=1e-5)
    np.testing.assert_array_equal(closed(net).layers[0].kernel, grouped.kernel)
