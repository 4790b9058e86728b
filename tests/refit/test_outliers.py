import keras
import numpy as np
import pytest
from keras import layers

import kerf
from kerf.refit import walker
from tests.helpers import chain, noise, quick


@pytest.fixture(scope="module")
def table():
    """A classifier of features of very different sizes, one of them with a heavy tail."""
    keras.utils.set_random_seed(0)
    x = noise(1500, 8) @ noise(8, 8, seed=1)
    y = (x[:, 0] + x[:, 1] * x[:, 2] > 0).astype(int)
    x[:, 6] *= 1e5
    x[:, 7] = np.where(np.arange(1500) % 120 == 0, 99_999, np.arange(1500) % 2)
    norm = layers.Normalization(mean=x.mean(axis=0).tolist(), variance=x.var(axis=0).tolist())
    model = chain((8,), norm, layers.Dense(48, "tanh"), layers.Dense(2, "softmax"))
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    model.fit(x, y, 64, epochs=12, verbose=0)
    return model, x, y


def splits(x, y, clean):
    return {
        "train": (x[:1000], y[:1000]),
        "val": (x[1000:1200], y[1000:1200]),
        "test": (clean[1200:], y[1200:]),
    }


@pytest.mark.parametrize(
    ("learner", "value", "row", "named"),
    [
        ("weight-sparse", -9999, 417, "Row 417 of the training"),
        ("uniform-quant", 1e20, 3, "Row 3 of the training"),
        ("channel-pruned", -9999, 1005, "Row 5 of the validation"),
    ],
)
def test_one_corrupt_cell_is_named_and_steers_nothing(table, learner, value, row, named):
    model, x, y = table
    corrupt = x.copy()
    corrupt[row, 1] = value
    given = {"learner": learner, "calibration_samples": 1000, "finetune_steps": 20}
    clean, ours = (quick(model, splits(each, y, x), **given).report for each in (x, corrupt))
    assert [named in text for text in ours["warnings"] if text not in clean["warnings"]] == [True]
    assert not any("Row" in text for text in clean["warnings"])
    assert ours["after"]["metric"] == pytest.approx(clean["after"]["metric"], abs=0.03)


def test_data_that_overflows_throughout_is_refused():
    model = chain((4,), layers.Dense(8, "tanh"), layers.Dense(2))
    with pytest.raises(kerf.KerfError, match="too large to calibrate"):
        quick(model, noise(200, 4) * 1e25)


def test_weights_that_are_not_finite_are_never_a_result(monkeypatch):
    monkeypatch.setattr(walker, "obeyed", lambda _, values: values * np.nan)
    with pytest.raises(kerf.KerfError, match="not finite"):
        quick(chain((4,), layers.Dense(8)), noise(200, 4))


def test_a_corrupt_cell_is_named_in_data_without_labels():
    x = noise(600, 4)
    x[7, 1] = -9999
    splits = {"train": x[:400], "val": x[400:500], "test": x[500:]}
    (warning,) = quick(chain((4,), layers.Dense(8), layers.Dense(2)), splits).report["warnings"]
    assert warning.startswith("Row 7 of the training data")
