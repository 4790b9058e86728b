"""A BatchNorm that is wired with `training=True` is neither updated nor folded."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from kerf.nets.batch_statistics import wired_training_holds
from kerf.nets.graph import Walk
from kerf.nets.net import Net
from tests.helpers import chain, noise, quick, randomised


class Block(layers.Layer):
    def build(self, shape):
        self.norm = layers.BatchNormalization()
        self.norm.build(shape)

    def call(self, x):
        return self.norm(x, training=True)


WIRINGS = {
    "layer": lambda x: layers.BatchNormalization()(x, training=True),
    "nested model": lambda x: chain(x.shape[1:], layers.BatchNormalization())(x, training=True),
    "own code": lambda x: Block()(x),
}


def generator(wiring):
    x = WIRINGS[wiring](layers.Conv2D(8, 3, use_bias=False)(image := keras.Input((6, 6, 2))))
    return randomised(keras.Model(image, layers.Conv2D(2, 1)(layers.ReLU()(x))))


def moving(model):
    return [weight.numpy() for weight in model.weights if "moving" in weight.name]


@pytest.mark.parametrize(
    ("wiring", "learner"),
    [("layer", "uniform-quant"), ("nested model", "weight-sparse"), ("own code", "weight-sparse")],
)
def test_the_callers_model_is_untouched_and_the_saved_model_is_written(wiring, learner, tmp_path):
    model, x = generator(wiring), noise(120, 6, 6, 2)
    before, given = model.get_weights(), {"sparsity": 0.05} if learner == "weight-sparse" else {}
    given |= {"exports": "serving", "output_dir": tmp_path, "finetune_steps": 2}
    result = quick(model, x, learner=learner, **given)
    np.testing.assert_equal(model.get_weights(), before)
    if wired_training_holds() and wiring != "own code":
        np.testing.assert_equal(moving(result.model), moving(model))
    served = tf.saved_model.load(tmp_path / "serving/1").signatures["serving_default"]
    (answers,), wanted = served(tf.constant(x[:16])).values(), model(x[:16], training=False)
    assert np.abs(answers - wanted).mean() < 0.1 * np.std(wanted)


@pytest.mark.parametrize("wiring", WIRINGS)
def test_a_walk_answers_as_the_model_does_and_updates_nothing(wiring):
    net, x = Net.around(generator(wiring)), noise(4, 6, 6, 2)
    before, walk = net.digest(), Walk(net.graph, [[x]])
    for step in net.graph.steps:
        walk.advance(step)
    np.testing.assert_allclose(walk.values[0][net.graph.outputs[0]], net.predict([x])[0], atol=1e-5)
    assert net.digest() == before
