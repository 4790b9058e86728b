"""Kerf's figures for an original equal those of Keras, of scikit-learn, or of a sum by hand."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, losses, metrics
from sklearn import metrics as sk

from kerf.core.errors import KerfError
from kerf.evaluation.measurement import standard_error
from tests.evaluation.tasks import echo, figures, job_with, task_of
from tests.helpers import chain, noise


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def by_scikit_learn(kind, rng, count, weights):
    """Return outputs, labels, and each metric's value by name."""
    given = {"sample_weight": weights}
    if kind == "values":
        truth = rng.normal(size=count)
        output = truth + rng.normal(size=count)
        scorers = {"mse": sk.mean_squared_error, "mae": sk.mean_absolute_error}
        scorers |= {"r2_score": sk.r2_score}
        return output[:, None], truth, {n: f(truth, output, **given) for n, f in scorers.items()}
    classes = 2 if kind == "binary" else 4
    truth = rng.permutation(np.arange(count) % classes)
    chances = softmax(1.5 * np.eye(classes)[truth] + rng.normal(size=(count, classes)))
    chosen, entropy = chances.argmax(-1), sk.log_loss(truth, chances, **given)
    wanted = {"accuracy": sk.accuracy_score(truth, chosen, **given), "loss": None}
    wanted["loss"] = entropy * (1 if weights is None else weights.mean())
    wanted["mean_iou"] = sk.jaccard_score(truth, chosen, average="macro", **given)
    if kind == "classes":
        wanted["f1_score"] = sk.f1_score(truth, chosen, average="macro", **given)
        return chances, truth, wanted | {"perplexity": np.exp(entropy)}
    scorers = {"f1_score": sk.f1_score, "precision": sk.precision_score, "recall": sk.recall_score}
    wanted |= {name: score(truth, chosen, **given) for name, score in scorers.items()}
    wanted |= {"bce": entropy, "auc": sk.roc_auc_score(truth, chances[:, 1], **given)}
    return chances[:, 1:], truth, wanted


@pytest.mark.parametrize("kind", ["binary", "classes", "values"])
@settings(max_examples=4)
@given(st.integers(0, 1000), st.integers(40, 300), st.booleans(), st.booleans())
def test_metrics_by_name_equal_scikit_learns(kind, seed, count, weighted, as_logits):
    rng = np.random.default_rng(seed)
    weights = rng.uniform(0, 3, count) if weighted else None
    output, truth, wanted = by_scikit_learn(kind, rng, count, weights)
    if as_logits and kind != "values":
        output = np.log(output / (1 - output) if kind == "binary" else output)
    found = figures(job_with(echo(output), output, truth, weights, metric=",".join(wanted)))
    if "auc" in wanted:  # Keras's has 200 thresholds.
        assert found.pop("auc") == pytest.approx(wanted.pop("auc"), abs=5e-3)
    assert found == pytest.approx(wanted, rel=1e-4)


def half_error(truth, output):
    return keras.ops.mean(keras.ops.abs(truth - output), axis=-1) / 2


def compiled_case(name):
    """Return a compiled model, its inputs and labels, and the shape of its sample weights."""
    rng = np.random.default_rng(0)
    x, classes = noise(70, 4), rng.integers(3, size=70)
    if name == "smoothed":
        model, y = chain((4,), layers.Dense(3, "softmax")), np.eye(3)[classes]
        loss = losses.CategoricalCrossentropy(label_smoothing=0.2)
        scores = ["accuracy", metrics.TopKCategoricalAccuracy(2), metrics.F1Score("macro")]
    elif name == "focal":
        model, y = chain((4,), layers.Dense(1)), (classes[:, None] > 0).astype(float)
        loss = losses.BinaryFocalCrossentropy(from_logits=True)
        scores = [metrics.AUC(from_logits=True), metrics.BinaryAccuracy(threshold=0.0)]
    elif name == "tags":
        model, y = chain((4,), layers.Dense(4, "sigmoid")), (x > 0).astype(float)
        loss, scores = "bce", [metrics.AUC(multi_label=True), metrics.Precision(), "accuracy"]
    elif name == "function":
        model, y = chain((4,), layers.Dense(2)), noise(70, 2, seed=1)
        loss, scores = half_error, [half_error, metrics.RootMeanSquaredError(), "mae"]
    else:
        x, y = rng.integers(5, size=(70, 6)), rng.integers(3, size=(70, 6))
        stack = [layers.Embedding(5, 4, mask_zero=True), layers.Dense(3)]
        model, scores = chain((6,), *stack, dtype="int32"), ["accuracy"]
        loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(loss=loss, metrics=scores[1:], weighted_metrics=scores[:1], run_eagerly=True)
    return model, x, y, rng.uniform(0, 2, y.shape if name == "padded" else len(y))


@pytest.mark.parametrize("name", ["smoothed", "focal", "tags", "function", "padded"])
def test_a_compiled_models_figures_equal_those_of_evaluate(name):
    model, x, y, weights = compiled_case(name)
    wanted = model.evaluate(x, y, len(x), 0, weights, return_dict=True)
    found = figures(job_with(model, x, y, weights))
    found |= figures(job_with(model, x, y, weights, metric="loss"))
    assert found == pytest.approx(wanted, rel=1e-4)


def test_a_file_gives_its_loss_and_metrics_and_a_missing_one_is_a_note(tmp_path):
    model, x = chain((4,), layers.Dense(1)), noise(40, 4)
    loss = losses.BinaryCrossentropy(from_logits=True, label_smoothing=0.1)
    model.compile(loss=loss, metrics=[half_error, metrics.RootMeanSquaredError()])
    model.save(path := tmp_path / "model.keras")
    task = task_of(keras.saving.load_model(path, compile=False), x, x[:, 0] > 0, model=str(path))
    assert task.losses[0].formula.function.get_config()["label_smoothing"] == 0.1
    assert [output_metric.title for output_metric in task.output_metrics] == [
        "root_mean_squared_error"
    ]
    assert "half_error" in task.notes[0]


def test_a_perfect_sigmoid_classifier_has_an_f1_of_one():
    truth = np.arange(50) % 3 == 0
    output = 0.1 + 0.8 * truth[:, None]
    assert figures(job_with(echo(output), output, truth, metric="f1_score"))["f1_score"] == 1


def test_a_metric_knows_its_direction():
    def overlap(truth, output):
        return truth * output

    def gap(truth, output):
        return keras.ops.abs(truth - output)

    lower = ["bce", "BCE", "mse", "kld", "hinge", "log_cosh", "false_negatives", "loss", gap]
    lower += [losses.Dice(), metrics.BinaryCrossentropy(name="score")]
    higher = ["auc", "recall", "accuracy", "mean_iou", overlap, metrics.Precision(name="errors")]
    output = np.linspace(0.1, 0.9, 40)[:, None]
    task = task_of(echo(output), output, output > 0.5, metric=lower + higher)
    found = [output_metric.metric.higher_is_better for output_metric in task.output_metrics]
    assert found == [False] * len(lower) + [True] * len(higher)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_linear_output_aimed_at_0_and_1_is_no_logit(compiled):
    truth = np.arange(200) % 2
    output = truth[:, None] + 0.22 * noise(200, 1)
    model = echo(output)
    if compiled:
        model.compile(loss="mse")
    error = sk.mean_squared_error(truth, output)
    assert figures(job_with(model, output, truth)) == {"mean_squared_error": pytest.approx(error)}
    found = figures(job_with(model, output, truth, metric="accuracy"))
    assert found["accuracy"] == pytest.approx(sk.accuracy_score(truth, output > 0.5))


@pytest.mark.parametrize("ignored", [255, -1, 0])
def test_an_ignored_label_counts_in_no_figure(ignored):
    logits, truth = noise(30, 4, 4, 3), np.random.default_rng(0).integers(3, size=(30, 4, 4))
    truth[:, 0] = ignored
    ours, theirs = logits[truth != ignored], truth[truth != ignored]
    flags = {"metric": "accuracy,mean_iou,loss", "ignore_label": ignored}
    wanted = {
        "accuracy": sk.accuracy_score(theirs, ours.argmax(-1)),
        "mean_iou": sk.jaccard_score(theirs, ours.argmax(-1), average="macro"),
        "loss": sk.log_loss(theirs, softmax(ours), labels=range(3)),
    }
    assert figures(job_with(echo(logits), logits, truth, **flags)) == pytest.approx(wanted, 1e-5)
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=ignored)
    found = figures(job_with(echo(logits), logits, truth, loss=loss, metric="loss"))
    assert found["loss"] == pytest.approx(float(loss(truth, logits)), rel=1e-5)
    if ignored:
        with pytest.raises(KerfError, match=f"give --ignore_label {ignored}"):
            task_of(echo(logits), logits, truth)


def test_perplexity_weighs_tokens_and_leaves_out_padding():
    rng = np.random.default_rng(0)
    logits, truth = noise(25, 6, 9), rng.integers(9, size=(25, 6))
    weights = rng.integers(3, size=(25, 6)).astype(float)
    entropies = -np.log(np.take_along_axis(softmax(logits), truth[..., None], -1)[..., 0])
    job = job_with(echo(logits), logits, truth, weights, metric="perplexity", ignore_label=0)
    wanted = np.exp(np.average(entropies, weights=weights * (truth != 0)))
    assert figures(job)["perplexity"] == pytest.approx(wanted, rel=1e-5)
    assert not job.task.metric.higher_is_better


def test_ctc_is_judged_by_its_edits():
    paths = np.tile([[1, 1, 0, 1, 2, 0], [0, 3, 3, 0, 0, 0]], (10, 1))
    logits, truth = 4 * np.eye(4)[paths] - 1, np.tile([[1, 1, 2], [3, 2, 0]], (10, 1))
    model = echo(logits)
    model.compile(loss=losses.CTC())
    assert figures(job_with(model, logits, truth)) == {"edit_distance": pytest.approx(1 / 5)}
    wanted = float(losses.CTC()(truth, logits))
    assert figures(job_with(model, logits, truth, metric="loss"))["loss"] == pytest.approx(wanted)


def test_vectors_without_labels_are_judged_by_their_cosine():
    x = noise(40, 8)
    job = job_with(echo(x), x, metric="cosine")
    wanted = np.diag(sk.pairwise.cosine_similarity(x, x + 1)).mean()
    moved = job.evaluate(lambda inputs: [inputs[0] + 1], job.data.test)
    assert moved == pytest.approx(wanted) and figures(job) == {"cosine": pytest.approx(1)}


def test_the_standard_error_is_that_of_a_mean_even_if_the_samples_are_sorted():
    output = np.sort(np.abs(noise(2000, 1)), axis=0)
    job = job_with(echo(output), output, np.full(2000, -0.5), metric="mae")
    (row,) = job.measure(job.net.predict, job.data.test)
    assert standard_error(row) == pytest.approx(output.std() / 2000**0.5, rel=0.35)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"metric": "price:mae"}, "names the output 'price'"),
        ({"metric": "edit_distance"}, "it needs transcripts"),
        ({"metric": lambda truth: truth}, "doesn't suit this model"),
        ({"loss": "mse,mae"}, "one loss for all outputs"),
        ({"loss": lambda truth, output: truth}, "no finite value with a gradient"),
        ({"class_weight": "3:2"}, "classes from 0 to 2"),
        ({"class_weight": "1:-2"}, "a weight of 0 or more"),
        ({"class_weight": "heavy"}, "as in 0:1,1:20"),
        ({"class_weight": {0: 0, 1: 0, 2: 0}}, "Make one positive"),
    ],
)
def test_what_does_not_suit_the_model_is_refused_at_once(flags, message):
    logits = noise(30, 3)
    with pytest.raises(KerfError, match=message):
        task_of(echo(logits), logits, np.arange(30) % 3, **flags)
