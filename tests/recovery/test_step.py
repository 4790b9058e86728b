"""Fine-tuning minimises what Keras's `fit` would."""

from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers, losses, regularizers

from kerf.core.devices import Devices
from kerf.core.errors import KerfError
from kerf.core.execution import Execution
from kerf.data_sources.augment import Augmentation
from kerf.recovery.compressed import Compressed
from kerf.recovery.prepared import PreparedModel
from kerf.recovery.rates import optimizer_for
from kerf.recovery.step import Recipe
from kerf.recovery.trainer import train
from kerf.utils.console import Console
from tests.evaluation.tasks import job_with
from tests.helpers import chain, noise


class Penalised(layers.Layer):
    def call(self, x):
        self.add_loss(0.3 * keras.ops.mean(x**2))
        return x


def trained(job, steps, size, rate=1e-2):
    net, console = job.net.copy(), Console(quiet=True)
    student = PreparedModel.of(Compressed(net))
    student.compile(optimizer_for(job, student, size, rate))
    recipe = Recipe("train", steps, size, 0.0, Augmentation())
    execution = Execution(console, Devices())
    return train(job, student, recipe, execution, np.inf), net, console.warnings


def test_the_loss_is_that_of_fit_with_its_weights_and_penalties():
    penalties = {"kernel_regularizer": regularizers.L2(0.1), "activity_regularizer": "l1"}
    model = chain((4,), layers.Dense(5, **penalties), Penalised(), layers.Dense(3))
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, run_eagerly=True)
    x, y, weights = noise(30, 4), np.arange(30) % 3, np.repeat([0.0, 1.0, 5.0], 10)
    job = job_with(model, x, y, weights, class_weight="2:4")
    wanted = model.train_on_batch(x, y, weights * np.where(y == 2, 4, 1))
    (first,) = trained(job, 1, 30)[0]
    assert first * job.task.loss_unit == pytest.approx(wanted, rel=1e-4)


def test_ctc_trains():
    x, truth = noise(16, 6, 3), np.tile([[1, 2], [3, 0]], (8, 1))
    model = chain((6, 3), layers.Dense(4))
    job = job_with(model, x, truth, loss="ctc")
    curve = trained(job, 20, 16)[0]
    wanted = float(losses.CTC()(truth, model(x)))
    assert curve[0] * job.task.loss_unit == pytest.approx(wanted, rel=1e-4)
    assert curve[-1] < curve[0]


def test_a_batch_that_overflows_teaches_nothing():
    x = noise(64, 4)
    x[5, 1] = 1e20
    model = chain((4,), layers.Dense(4), layers.BatchNormalization(), layers.Dense(1))
    _, net, warnings = trained(job_with(model, x, noise(64, 1, seed=1)), 8, 16)
    assert max(np.abs(weight).max() for weight in net.model.get_weights()) < 10
    assert "left out 2 of 8 batches" in warnings[0]


def test_a_batch_with_an_extreme_loss_is_learned_from_and_stalls_nothing():
    x = noise(256, 4)
    y, model = x.sum(axis=1, keepdims=True), chain((4,), layers.Dense(1))
    x[5], y[5] = 1e4 * x[5], 1e4 * y[5]
    curve, net, warnings = trained(job_with(model, x, y), 160, 16, rate=0.1)
    assert np.isfinite(curve).all() and max(curve) > 1e4 and not warnings
    np.testing.assert_allclose(net.model.get_weights()[0], 1, atol=0.05)


def test_batch_norm_does_not_remember_an_extreme_sample():
    x = noise(256, 4)
    x[5, 1] = -9999
    model = chain((4,), layers.BatchNormalization(), layers.Dense(1))
    net = trained(job_with(model, x, noise(256, 1, seed=1)), 16, 16)[1]
    assert net.model.layers[0].moving_variance.numpy().max() < 8


def in_float16(model, x, y):
    job = job_with(model, x, y)
    return replace(job, options=replace(job.options, precision="float16"))


def test_a_gradient_that_overflows_float16_is_taken_again_at_a_lower_scale():
    model = chain((4,), layers.Dense(4, use_bias=False), layers.Dense(1, use_bias=False))
    model.set_weights([1e-4 * noise(4, 4), noise(4, 1, seed=1)])
    x, y = 5000 * noise(32, 4, seed=2), noise(32, 1, seed=3)
    curve, half, warnings = trained(in_float16(model, x, y), 4, 32, rate=1e-5)
    full = trained(job_with(model, x, y), 4, 32, rate=1e-5)[1]
    start, ours, wanted = (each.get_weights()[0] for each in (model, half.model, full.model))
    assert np.isfinite(curve).all() and not warnings
    assert np.linalg.norm(ours - wanted) < 0.1 * np.linalg.norm(wanted - start)


def test_a_forward_pass_that_overflows_float16_is_refused():
    model = chain((4,), layers.Dense(4), layers.Dense(1))
    with pytest.raises(KerfError, match="--precision bfloat16"):
        trained(in_float16(model, 1e6 * noise(32, 4), noise(32, 1)), 1, 32)
