"""The divergence and the drop see what counts, and nothing else."""

import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers

from kerf.evaluation import divergence
from kerf.evaluation.corrupt import usual_outputs, without_wild_labels
from kerf.evaluation.drop import drop_judge
from kerf.evaluation.metric import Metric
from kerf.evaluation.weighting import Weights
from tests.evaluation.tasks import echo, figures, job_with, task_of
from tests.helpers import chain, noise


@pytest.mark.parametrize("kept", [10**9, 0])
def test_the_divergence_ignores_positions_of_weight_zero(kept, monkeypatch):
    monkeypatch.setattr(divergence, "_MOST_KEPT", kept)
    model = chain((5,), layers.Embedding(4, 3, name="table"), dtype="int32")
    tokens = np.random.default_rng(0).integers(4, size=(160, 5))
    job = job_with(model, tokens, tokens % 3, tokens != 0)
    net = job.net.copy()
    comparison = divergence.Comparison(job, net, job.data.validation)
    net.weights["table/embeddings"].assign_add(np.eye(4, 3) * [9, 0, 0])
    assert comparison() == pytest.approx(0, abs=1e-6)
    net.weights["table/embeddings"].assign_add(np.eye(4, 3) * [0, 9, 0])
    assert comparison() > 0.1


@pytest.mark.parametrize("cell", [-9999, 1e20, np.inf])
@pytest.mark.parametrize("width", [3, 20_000])
def test_the_answer_to_a_corrupt_sample_sets_no_scale(cell, width):
    output = noise(64, width)
    output[7, 1] = cell
    assert np.array_equal(usual_outputs(output), np.delete(output, 7, axis=0))
    assert task_of(echo(output), output).head.spread == pytest.approx(1, rel=0.3)


def test_a_wild_label_is_named_and_stays_in_the_data():
    output = noise(200, 1)
    job = job_with(echo(output), output, np.where(np.arange(200) == 42, -9999, output[:, 0]))
    assert job.task.notes[0].startswith("Row 42 of the training data")
    assert all(42 in split.rows for split in vars(job.data).values())
    # Stored runs took their digest without it.
    digested = without_wild_labels(job.task.heads, job.data)
    assert [42 in x.rows for x in vars(digested).values()] == [False, False, True]


@pytest.mark.parametrize("cell", [-9999, 1e20, np.inf, np.nan])
def test_one_extreme_answer_does_not_decide_the_divergence(cell):
    teacher = noise(256, 3)
    head = task_of(echo(teacher), teacher).head
    usual = float(head.divergence(1.1 * teacher, teacher, Weights(), 1.0))
    assert usual == pytest.approx(0.01 * np.square(teacher).mean() / head.spread, rel=0.02)
    teacher[7, 1] = cell
    found = float(head.divergence(1.1 * teacher, teacher, Weights(), 1.0))
    assert found == pytest.approx(usual, rel=0.2)


def test_many_classes_take_memory_for_a_batch_alone():
    x, names = noise(1500, 2), "accuracy,mean_iou,perplexity,top_k_categorical_accuracy"
    model = chain((2,), layers.Dense(32_000))
    job = job_with(model, x, np.arange(1500), metric=names)
    tracemalloc.start()
    found = figures(job)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["perplexity"] == pytest.approx(32_000, rel=0.01)
    assert peak < 1500 * 32_000 * 4 / 2


def test_the_worst_output_sets_the_drop_and_an_error_may_be_relative():
    x = noise(300, 2)
    start = keras.Input((2,))
    model = keras.Model(
        start, [layers.Dense(3, name="kind")(start), layers.Dense(1, name="size")(start)]
    )
    kinds, sizes = (np.asarray(each) for each in model(x))
    truth = sizes + 0.01 * noise(300, 1, seed=1)
    job = job_with(model, x, [kinds.argmax(-1), truth])
    net = job.net.copy()
    net.weights["size/bias"].assign_add([0.01])
    before, after = (np.square(sizes + shift - truth).mean() for shift in (0, 0.01))
    drop = drop_judge(job, relative=True)(net)
    assert (drop.metric, drop.unit) == ("size mean_squared_error", "%")
    assert drop.value == pytest.approx(100 * (after / before - 1), rel=1e-3)
    assert drop_judge(job)(net).bound < 1


def test_a_relative_drop_is_points_of_a_share_and_percent_of_all_else():
    score, error = Metric("score", True), Metric("error", False)
    assert [score.drop(0.5, 0.49, True), score.drop(30, 29.7, True)] == pytest.approx([1, 1])
    assert [error.drop(0.4, 0.5, True), error.drop(0.4, 0.5)] == pytest.approx([25, 0.1])
