import shutil
import sys

import keras
import numpy as np
import pytest
from keras import layers

import kerf
from kerf.nets.loading import load_model
from tests.helpers import chain, job_for, noise, quick, same_weights

MODULE = """
import keras
import numpy as np

class Doubled(keras.layers.Layer):
    def call(self, x):
        return 2 * x

def model():
    return keras.Sequential([keras.Input((4,)), Doubled(), keras.layers.Dense(3)])

def data():
    return np.random.default_rng(0).normal(size=(60, 4))
"""


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_the_users_own_functions_and_layers_are_imported(own_module, suffix):
    made = job_for(None, None, model="mine:model", dataset="mine.py:data").net.model
    made.save(f"model{suffix}")
    flags = {"model": f"model{suffix}", "dataset": "mine:data"}
    with pytest.raises(kerf.KerfError, match=r"'Doubled'.*--custom_objects"):
        job_for(None, None, **flags)
    assert same_weights(job_for(None, None, custom_objects="mine", **flags).net.model, made)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_code_in_a_file_loads_when_it_is_allowed(tmp_path, suffix):
    model = chain((4,), layers.Lambda(lambda x: x * 2, output_shape=(4,)), layers.Dense(2))
    model.save(tmp_path / f"m{suffix}")
    result = quick(tmp_path / f"m{suffix}", noise(50, 4), learner="full-prec", allow_code=True)
    np.testing.assert_allclose(result.model(noise(3, 4)), model(noise(3, 4)))


def test_a_file_of_another_kind_gets_advice(convnet, tmp_path):
    convnet.save_weights(tmp_path / "m.weights.h5")
    (tmp_path / "m.tflite").write_bytes(b"\x1c\0\0\0TFL3" + bytes(99))
    (tmp_path / "saved/1").mkdir(parents=True)
    (tmp_path / "saved/1/saved_model.pb").touch()
    for name, advice in (
        ("m.weights.h5", "no architecture.*module:function"),
        ("m.tflite", "LiteRT file.*model.save"),
        ("saved", "SavedModel.*model.save"),
        ("saved/1", "SavedModel"),
    ):
        with pytest.raises(kerf.KerfError, match=advice):
            quick(tmp_path / name, noise(50, 8, 8, 1))


def test_a_stateful_model_is_told_how_to_pass_its_state():
    model = keras.Sequential([keras.Input((2, 3), 4), layers.GRU(2, stateful=True)])
    with pytest.raises(kerf.KerfError, match="initial_state"):
        quick(model, noise(50, 2, 3))


def test_a_file_is_read_by_its_content_whatever_its_name(files, convnet, tmp_path):
    assert same_weights(
        load_model(shutil.copy(files / "model.keras", tmp_path / "Model.H5")), convnet
    )


def test_adapted_preprocessing_survives_the_copy():
    codes = np.random.default_rng(0).choice([3, 40, 500], size=(60, 2))
    lookup, normalise = layers.IntegerLookup(), layers.Normalization()
    lookup.adapt(codes)
    normalise.adapt(5 * noise(30, 2, 4) + 1)
    model = chain((2,), lookup, layers.Embedding(4, 4), normalise, layers.Dense(2), dtype="int64")
    np.testing.assert_allclose(job_for(model, codes).net([codes])[0], model(codes), atol=1e-6)
