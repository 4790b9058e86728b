import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from kerf.targets.checking import write_checked
from kerf.targets.litert import LiteRT
from tests.helpers import chain, noise, quick
from tests.targets.exporting import net_of, rounded


@pytest.mark.parametrize("integer", [False, True])
def test_an_lstm_of_free_length_takes_one_sample_at_a_time(tmp_path, integer):
    net, x = net_of(chain((None, 3), layers.LSTM(4), layers.Dense(2)), noise(40, 5, 3))
    quantized = rounded(net, calibration=x) if integer else None
    predict, _, written = write_checked(LiteRT(), net, tmp_path, x, quantized)
    assert "one sample at a time" in written.notes[0]
    longer = [noise(3, 11, 3)]
    np.testing.assert_allclose(predict(longer), net.predict(longer), atol=0.05 if integer else 1e-5)


@pytest.mark.parametrize("integer", [False, True])
def test_tables_of_text_reach_the_file(tmp_path, integer):
    inputs = [keras.Input((1,), dtype="string", name=name) for name in "xy"]
    codes = [layers.StringLookup(vocabulary=list(letters)) for letters in ("ab", "ca")]
    parts = [layers.Embedding(3, 4)(code(x)) for code, x in zip(codes, inputs, strict=True)]
    model = keras.Model(inputs, layers.Dense(2)(layers.Flatten()(layers.Add()(parts))))
    rows = {"x": np.array([["a"], ["b"], ["c"]] * 14), "y": np.array([["a"], ["c"]] * 21)}
    net, x = net_of(model, rows)
    quantized = rounded(net, calibration=x) if integer else None
    assert write_checked(LiteRT(), net, tmp_path, x, quantized)[1] < (0.05 if integer else 1e-5)


class Lowered(layers.Layer):
    def call(self, text):
        return tf.strings.lower(text)


def test_a_model_that_litert_has_no_ops_for_is_still_served(tmp_path):
    words = layers.StringLookup(vocabulary=["good", "bad"], output_mode="one_hot")
    model = chain((1,), Lowered(), words, layers.Dense(2), dtype="string")
    text = np.array(["Good", "bad", "so"] * 14)
    files = quick(model, text, sparsity=0.5, output_dir=tmp_path).report["files"]
    assert "LiteRT has no builtin op for" in files["litert"]["skipped"]
    assert "StringLower" in files["litert"]["skipped"]
    assert files["keras"]["largest_output_error"] < 1e-5
    given = {"deploy": "serving", "output_dir": tmp_path / "served"}
    files = quick(model, text, sparsity=0.5, **given).report["files"]
    assert files["serving"]["largest_output_error"] < 1e-5


def test_a_sparse_kernel_keeps_the_weights_past_its_last_whole_block(tmp_path):
    model = chain((6,), layers.Dense(16))
    kept = np.zeros((6, 16), np.float32)
    kept[:, :3] = 1
    model.layers[0].kernel.assign(model.layers[0].kernel * kept)
    net, inputs = net_of(model, noise(40, 6))
    predict, _, written = write_checked(LiteRT(), net, tmp_path, inputs)
    np.testing.assert_allclose(predict(inputs)[0], model(inputs[0]), atol=1e-5)
    assert "last weights" in written.notes[0]
