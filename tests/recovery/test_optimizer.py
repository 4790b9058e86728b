import keras
import numpy as np
import pytest
import tensorflow as tf

from kerf.recovery.optimizer import Optimizer, orthogonalised
from tests.helpers import noise

START, TARGET = noise(12, 20), noise(12, 20, seed=1)


def gradient(weight):
    return (weight.numpy() - TARGET) ** 3


def descended(rates, steps=25, factor=1.0, orthogonal=None, scales=None):
    weights = [tf.Variable(START) for _ in rates]
    optimizer = Optimizer(weights, rates, orthogonal or {}, scales or {})
    for step in range(1, steps + 1):
        optimizer.apply([gradient(w) for w in weights], tf.constant(float(step)), factor)
    return [weight.numpy() for weight in weights]


def by_keras(rate, scale=1.0, steps=25):
    """Keras's Adam trains `weight / scale`, on the same loss."""
    variable = keras.Variable(START / scale)
    adam = keras.optimizers.Adam(rate, beta_2=0.99, epsilon=1e-9)
    for _ in range(steps):
        adam.apply([gradient(variable * scale) * scale], [variable])
    return variable.numpy() * scale


def test_each_weight_follows_adam_at_its_own_rate_times_the_schedules_factor():
    slow, fast = descended([0.01, 0.1], factor=0.5)
    np.testing.assert_allclose(slow, by_keras(0.005), atol=1e-4)
    np.testing.assert_allclose(fast, by_keras(0.05), atol=1e-4)


def test_a_weight_with_scales_is_trained_as_its_quotient_would_be():
    scale = np.geomspace(0.05, 4, 20, dtype=np.float32)
    scaled, plain = descended([0.02, 0.02], scales={0: scale})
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
    step = START - descended([0.1], steps=1, orthogonal={0: True})[0]
    assert np.corrcoef(step.ravel(), (left @ right).ravel())[0, 1] > 0.97
    assert np.square(step).mean() ** 0.5 == pytest.approx(0.25 * 0.1, rel=0.25)


def test_a_weight_without_a_gradient_stays_where_it_is():
    weight = tf.Variable(START)
    Optimizer([weight], [0.1], {}, {}).apply([None], tf.constant(1.0), 1.0)
    np.testing.assert_array_equal(weight.numpy(), START)
