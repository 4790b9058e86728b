"""A program that was written against the first release. It uses every public name.

Never edit it to suit a later Kerf: it must keep working as it is.
"""

import math

import keras
import numpy as np
import tensorflow as tf

import kerf


class Gain(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(shape[-1],), initializer="ones")

    def call(self, x):
        return x * self.gain


class Rounding(kerf.Learner):
    """Its other members have names that a later Kerf may well use for its own."""

    levels = (64, 16, 4)
    level_name = "steps"
    name = options = kernels = None

    def __init__(self):
        super().__init__()
        self.units, self.space, self.statistics = 1, 2, 3

    def apply(self, weight, step):
        return tf.round(weight / step) * step

    def check(self):
        raise AssertionError("Kerf must not call a plug-in's own helpers.")

    def cost(self, shape, level):
        return math.prod(shape) * math.log2(level) * self.units

    def project(self, weight, level):
        return self.apply(weight, 1 / level)


def main(folder):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 12)).astype("float32")
    layers = [keras.layers.Dense(32, "relu", name="wide"), Gain(), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((12,)), *layers])
    data = x, model.predict(x, verbose=0).argmax(axis=1)
    common = {"search": "global", "finetune_steps": 5, "exports": "packed", "quiet": True}

    kerf.register_layer(Gain, inputs={"gain": 0}, outputs=None, width=None)
    result = kerf.compress(model, data, learner="channel", cp_preserve_ratio=0.5, **common)
    assert isinstance(result, kerf.Result) and result.unmet == []
    assert result.plan.stages[0].learner == "channel-pruned"
    assert result.plan.stages[0].levels == {"wide": 16}
    assert result.report["after"]["flops"] == result.report["before"]["flops"] / 2
    assert "16 of 32" in result.summary() and "iframe" in result._repr_html_()
    path = result.export(folder / "half", overwrite=False)
    loaded = kerf.load(path, custom_objects={"Gain": Gain}, allow_code=False, max_memory=10**6)
    np.testing.assert_array_equal(loaded(x), result.model(x))

    learner = f"{__name__}:Rounding"
    result = kerf.compress(model=model, data=data, learner=learner, keep_cost=0.34, **common)
    assert result.report["stages"][0]["level"] == "steps"
    assert not (result.model.get_layer("wide").kernel.numpy() * 4 % 1).any()

    try:
        kerf.compress(model, data, sparsity=75)
    except kerf.KerfError as error:
        assert "--sparsity" in str(error)
    else:
        raise AssertionError("A sparsity of 75 must be refused.")
