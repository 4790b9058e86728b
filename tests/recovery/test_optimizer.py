from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from kerf.recovery.optimizer import Optimizer, Rate, orthogonalised, schedule
from tests.helpers import noise

START, TARGET = noise(12, 20), noise(12, 20, seed=1)


def gradient(weight):
    return (weight.numpy() - TARGET) ** 3


def following(rates, weights, factor=1.0):
    """The model stays at the peak of its schedule."""
    optimizer = Optimizer(rates, factor)
    optimizer.follow(SimpleNamespace(weights=weights, step=5.0, steps=100.0))
    return optimizer


def descended(rates, steps=25, factor=1.0):
    weights = [keras.Variable(START) for _ in rates]
    optimizer = following(rates, weights, factor)
    for _ in range(steps):
        optimizer.apply([gradient(w) for w in weights], weights)
    return [weight.numpy() for weight in weights]


def by_keras(rate, scale=1.0, steps=25):
    """Keras's Adam trains `weight / scale`, on the same loss."""
    variable = keras.Variable(START / scale)
    adam = keras.optimizers.Adam(rate, beta_2=0.99, epsilon=1e-9)
    for _ in range(steps):
        adam.apply([gradient(variable * scale) * scale], [variable])
    return variable.numpy() * scale


def test_each_weight_follows_adam_at_its_own_rate_times_the_learning_rate():
    slow, fast = descended([Rate(0.01), Rate(0.1)], factor=0.5)
    np.testing.assert_allclose(slow, by_keras(0.005), atol=1e-4)
    np.testing.assert_allclose(fast, by_keras(0.05), atol=1e-4)


def test_a_weight_with_scales_is_trained_as_its_quotient_would_be():
    scale = np.geomspace(0.05, 4, 20, dtype=np.float32)
    scaled, plain = descended([Rate(0.02, scales=scale), Rate(0.02)])
    np.testing.assert_allclose(scaled, by_keras(0.02, scale), atol=1e-4)
    assert np.abs(scaled - plain).max() > 0.1


@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (3, 3, 8, 12)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    left, values, right = np.linalg.svd(noise(*shape).reshape(-1, shape[-1]), full_matrices=False)
    update = (left * np.geomspace(50, 1, len(values), dtype=np.float32)) @ right
    result = orthogonalised(tf.constant(update.reshape(shape))).numpy()
    core = left.T @ result.reshape(update.shape) @ right.T / (0.25 * max(update.shape) ** 0.5)
    np.testing.assert_allclose(core, np.diag(np.diag(core)), atol=1e-3)
    assert 0.65 < np.diag(core).min() < np.diag(core).max() < 1.25


def test_muons_first_step_is_against_the_gradients_polar_factor():
    left, _, right = np.linalg.svd((START - TARGET) ** 3, full_matrices=False)
    step = START - descended([Rate(0.1, muon=True)], steps=1)[0]
    assert np.corrcoef(step.ravel(), (left @ right).ravel())[0, 1] > 0.97
    assert np.square(step).mean() ** 0.5 == pytest.approx(0.25 * 0.1, rel=0.25)


def test_the_rate_rises_then_falls_to_nothing_and_is_steady_without_a_schedule():
    shares = [float(schedule(float(step), 200.0)) for step in (1, 10, 106, 200)]
    assert shares == pytest.approx([0.1, 1, 0.5, 1 / 190])
    assert float(schedule(201.0, 200.0)) == float(schedule(7.0, 0.0)) > 0
