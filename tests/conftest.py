import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Tests run side by side, and threads that spin while they wait would slow each other down.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

import keras
import numpy as np
import pytest
from hypothesis import settings
from keras import layers
from sklearn.datasets import load_digits

from kerf.run.exports import Exports
from kerf.targets.timing import time_alternately

# Tracing makes millions of small objects, and the default collector rescans them all the time.
gc.set_threshold(50_000, 20, 20)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERF_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def brief_timings():
    """No test judges a timing, so none needs to be steady."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time_alternately, "__defaults__", (0.02, *time_alternately.__defaults__[1:]))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_damage_table():
    """It takes a second of each run. The tests that read it put the original back."""
    with pytest.MonkeyPatch.context() as patch:
        original = Exports._damage
        patch.setattr(Exports, "_damage", lambda *_: {})
        yield original


@pytest.fixture(autouse=True)
def seeded():
    """A test's random weights don't depend on which tests ran before it."""
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def digits():
    bunch = load_digits()
    return bunch.images[..., None].astype(np.float32) / 16, bunch.target


@pytest.fixture(scope="session")
def convnet(digits):
    """A small trained residual net. No test may change it."""
    keras.utils.set_random_seed(0)
    image = keras.Input((8, 8, 1), name="image")
    x = layers.Conv2D(16, 3, padding="same", activation="relu", name="stem")(image)
    y = layers.Conv2D(16, 3, padding="same", activation="relu", name="inner")(x)
    y = layers.Conv2D(16, 3, padding="same", use_bias=False, name="outer")(y)
    x = layers.ReLU()(layers.Add()([x, layers.BatchNormalization(momentum=0.8, name="norm")(y)]))
    x = layers.Dropout(0.1)(layers.Flatten()(layers.MaxPooling2D()(x)))
    model = keras.Model(image, layers.Dense(10, activation="softmax", name="digit")(x))
    model.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
    model.fit(*digits, epochs=4, batch_size=64, verbose=0)
    return model


@pytest.fixture(scope="session")
def files(tmp_path_factory, convnet, digits):
    folder = tmp_path_factory.mktemp("inputs")
    convnet.save(folder / "model.keras")
    np.savez(folder / "data.npz", x_train=digits[0], y_train=digits[1])
    return folder
