import keras
import numpy as np
import pytest
from keras import layers

import kerf
from kerf.core.execution import Execution
from kerf.refit import refitter
from kerf.refit.calibration import Calibration
from tests.helpers import chain, job_for, noise, quick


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
    ("learner", "value", "row"),
    [
        ("weight-sparse", -9999, 417),
        ("uniform-quant", 1e20, 3),
        ("channel-pruned", -9999, 1005),
    ],
)
def test_one_corrupt_cell_stays_in_the_data_and_steers_nothing(table, learner, value, row):
    model, x, y = table
    corrupt = x.copy()
    corrupt[row, 1] = value
    given = {"learner": learner, "calibration_samples": 1000, "finetune_steps": 20}
    clean, ours = (quick(model, splits(each, y, x), **given).report for each in (x, corrupt))
    assert ours["samples"] == {"train": 1000, "validation": 200, "test": 300}
    assert ours["warnings"] == clean["warnings"]
    assert ours["after"]["metric"] == pytest.approx(clean["after"]["metric"], abs=0.03)


def test_data_that_overflows_throughout_is_refused():
    model = chain((4,), layers.Dense(8, "tanh"), layers.Dense(2))
    with pytest.raises(kerf.KerfError, match="too large to calibrate"):
        quick(model, noise(200, 4) * 1e25)


def test_weights_that_are_not_finite_are_never_a_result(monkeypatch):
    monkeypatch.setattr(refitter, "within_constraint", lambda _, values: values * np.nan)
    with pytest.raises(kerf.KerfError, match="not finite"):
        quick(chain((4,), layers.Dense(8)), noise(200, 4))


@pytest.mark.parametrize("cell", [-9999, 1e20, -3e38])
def test_one_corrupt_cell_does_not_spoil_the_refit_of_a_regression(cell):
    keras.utils.set_random_seed(0)
    model = chain((12,), layers.Dense(24, "relu"), layers.Dense(24, "relu"), layers.Dense(2))
    x, errors = noise(900, 4) @ noise(4, 12, seed=1), []
    for value in (0, cell):
        x[[7, 650], 1] = value
        data = {"train": x[:600], "val": x[600:750], "test": x[750:]}
        result = quick(model, data, sparsity=0.6, calibration_samples=600)
        errors.append(np.square(result.model(x[750:]) - model(x[750:])).mean())
    assert errors[1] < 1.5 * errors[0]


def test_the_large_rows_that_every_sample_has_keep_their_weight():
    x = 0.001 * noise(200, 100, 2)
    x[:, 0] = noise(200, 2, seed=1)
    job = job_for(chain((100, 2), layers.Dense(2, name="only")), x)
    found = Calibration(job, Execution())["only/kernel"]
    np.testing.assert_allclose(found.diagonal, 0.01, rtol=0.4)
