import shutil

import numpy as np
import tf_keras
from keras import layers

from kerf.nets.loading import load_model
from tests.helpers import chain, job_for, noise, same_weights


def test_a_keras_2_file_that_keras_3_refuses_gives_the_same_outputs(tmp_path):
    old = tf_keras.layers
    image = tf_keras.Input((6, 6, 3))
    x = old.Conv2DTranspose(4, 2)(old.SeparableConv2D(4, 2)(old.DepthwiseConv2D(2)(image)))
    model = tf_keras.Model(image, old.GRU(3)(old.Reshape((25, 4))(x)))
    model.save(tmp_path / "old.h5")
    loaded, images = load_model(tmp_path / "old.h5"), noise(2, 6, 6, 3)
    np.testing.assert_allclose(loaded(images), model(images), atol=1e-5)
    assert all(type(layer).__module__.startswith("keras.") for layer in loaded.layers)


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
