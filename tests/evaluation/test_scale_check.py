import re

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression

import kerf
from tests.helpers import chain, job_for, noise


def classifier(x, y, *first, sharpness=1.0):
    """A logistic regression on what the `first` layers give."""
    model = chain(x.shape[1:], *first, layers.Flatten())
    fit = LogisticRegression(max_iter=500).fit(np.asarray(model(x)), y)
    binary = len(fit.coef_) == 1
    model.add(layers.Dense(len(fit.coef_), "sigmoid" if binary else "softmax"))
    model.layers[-1].set_weights([sharpness * fit.coef_.T, sharpness * fit.intercept_])
    return model


def advice(model, data):
    with pytest.raises(kerf.KerfError, match="trained on another scale") as caught:
        job_for(model, data)
    flags = re.search(r"Give --input_scale (\S+?)(?: --input_offset=(\S+))?, if", str(caught.value))
    return [np.array((part or "0").split(","), float) for part in flags.groups()]


@pytest.fixture(scope="module")
def pixels(digits):
    return np.rint(255 * digits[0][:600]), digits[1][:600]


def test_a_folder_of_images_without_its_scale_stops_the_run(convnet, pixels, tmp_path):
    for number, (image, label) in enumerate(zip(*pixels, strict=True)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image[..., 0].astype("uint8")).save(tmp_path / f"{label}/{number}.png")
    scale, offset = advice(convnet, tmp_path)
    assert (scale, offset) == (pytest.approx(1 / 255), 0)
    for given in (float(scale[0]), 1):
        train = job_for(convnet, tmp_path, input_scale=given).data.train
        assert train.take(slice(None)).inputs[0].max() == pytest.approx(255 * given)


@pytest.mark.parametrize(
    ("trained", "given", "labelled", "wanted"),
    [
        ((1 / 255, 0), 1, False, (1 / 255, 0)),
        ((2 / 255, -1), 1, True, (2 / 255, -1)),
        ((1, 0), 1 / 255, True, (255, 0)),
    ],
)
def test_the_scaling_that_training_used_is_named(pixels, trained, given, labelled, wanted):
    x, y = pixels
    model = classifier(x * trained[0] + trained[1], y)
    found = advice(model, (x * given, y) if labelled else x * given)
    np.testing.assert_allclose(np.ravel(found), wanted, rtol=1e-6)


def test_audio_that_was_left_at_16_bits_is_noticed():
    y = np.arange(300) % 2
    x = np.rint(5000 * noise(300, 40) + 4000 * (2 * y[:, None] - 1) * np.sin(np.arange(40)))
    assert advice(classifier(x / 32768, y), (x, y))[0] == pytest.approx(1 / 32768)


def test_a_table_that_was_standardised_for_training_is_noticed():
    x, y = load_wine(return_X_y=True)
    scale, _ = advice(classifier((x - x.mean(0)) / x.std(0), y), (x, y))
    np.testing.assert_allclose(scale, 1 / x.std(0), rtol=0.2)


def test_a_regression_is_judged_by_its_loss(pixels):
    x, model = pixels[0], chain((8, 8, 1), layers.Flatten(), layers.Dense(1))
    assert advice(model, (x, np.asarray(model(x / 255))))[0] == pytest.approx(1 / 255)


def test_without_labels_the_first_batch_norm_tells_imagenets_statistics(pixels):
    x = np.concatenate([pixels[0], pixels[0][:, ::-1], 255 - pixels[0]], axis=-1)
    mean, deviation = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    model = chain(x.shape[1:], layers.Conv2D(8, 3), layers.BatchNormalization(momentum=0.0))
    model(right := (x / 255 - mean) / deviation, training=True)
    np.testing.assert_allclose(advice(model, x / 255), [1 / deviation, -mean / deviation], 1e-6)
    assert job_for(model, right)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("scale", "rescales", "sharpness"),
    [(1 / 255, False, 0.1), (1 / 255, False, 100), (1, False, 5), (1, True, 1), (1, True, 20)],
    ids=["unsure", "too sure", "raw and too sure", "own rescaling", "rescaling and too sure"],
)
def test_right_inputs_raise_no_alarm(pixels, scale, rescales, sharpness, labelled):
    x, y = pixels[0] * scale, pixels[1]
    model = classifier(
        x[:200], y[:200], *[layers.Rescaling(1 / 255)] * rescales, sharpness=sharpness
    )
    assert len(job_for(model, (x, y) if labelled else x).data.test) == 120


def test_running_statistics_that_training_has_hardly_moved_raise_no_alarm(pixels):
    x = pixels[0].reshape(-1, 64) / 255
    model = keras.Sequential([keras.Input((64,)), layers.Dense(32), layers.BatchNormalization()])
    for _ in range(5):
        model(x, training=True)
    assert len(job_for(model, x).data.test) == 120
