"""Fine-tuning minimises what Keras's `fit` would."""

import keras
import numpy as np
import pytest
from keras import layers, losses, regularizers

from kerf.core.devices import Devices
from kerf.core.execution import Execution
from kerf.data_sources.augment import Augmentation
from kerf.recovery.compressed import Compressed
from kerf.recovery.step import Recipe
from kerf.recovery.trainer import train
from kerf.utils.console import Console
from tests.evaluation.tasks import subject_with
from tests.helpers import chain, noise


class Penalised(layers.Layer):
    def call(self, x):
        self.add_loss(0.3 * keras.ops.mean(x**2))
        return x


def trained(subject, steps, size, rate=1e-2):
    student, console = Compressed(subject.net.copy()), Console(quiet=True)
    recipe = Recipe("train", steps, size, rate, 0.0, Augmentation())
    execution = Execution(console, Devices())
    return train(subject, student, recipe, execution, np.inf), student.net, console.warnings


def test_the_loss_is_that_of_fit_with_its_weights_and_penalties():
    penalties = {"kernel_regularizer": regularizers.L2(0.1), "activity_regularizer": "l1"}
    model = chain((4,), layers.Dense(5, **penalties), Penalised(), layers.Dense(3))
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, run_eagerly=True)
    x, y, weights = noise(30, 4), np.arange(30) % 3, np.repeat([0.0, 1.0, 5.0], 10)
    subject = subject_with(model, x, y, weights, class_weight="2:4")
    wanted = model.train_on_batch(x, y, weights * np.where(y == 2, 4, 1))
    (first,) = trained(subject, 1, 30)[0]
    assert first * subject.task.loss_unit == pytest.approx(wanted, rel=1e-4)


def test_ctc_trains():
    x, truth = noise(16, 6, 3), np.tile([[1, 2], [3, 0]], (8, 1))
    model = chain((6, 3), layers.Dense(4))
    subject = subject_with(model, x, truth, loss="ctc")
    curve = trained(subject, 20, 16)[0]
    wanted = float(losses.CTC()(truth, model(x)))
    assert curve[0] * subject.task.loss_unit == pytest.approx(wanted, rel=1e-4)
    assert curve[-1] < curve[0]


def test_a_batch_with_a_corrupt_cell_teaches_nothing():
    x = noise(64, 4)
    x[5, 1] = 1e20
    model = chain((4,), layers.Dense(4), layers.BatchNormalization(), layers.Dense(1))
    _, net, warnings = trained(subject_with(model, x, noise(64, 1, seed=1)), 8, 16)
    assert max(np.abs(weight).max() for weight in net.model.get_weights()) < 10
    assert "left out 2 of 8 batches" in warnings[0]
