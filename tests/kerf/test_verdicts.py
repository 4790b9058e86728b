"""A run says what was lost, in every output, and holds it to the budget."""

import json
import sys
from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers

import kerf
from kerf import cli
from kerf.config.settings import Settings
from kerf.evaluation.drop import drop_judge
from kerf.reports import json_report
from kerf.stages.builtin_training import _cache_path
from tests.evaluation.tasks import echo, job_with
from tests.helpers import Mystery, chain, job_for, noise, quick

PRUNING = {"sparsity": 0.6, "skip_layers": "kind"}


@pytest.fixture(scope="module")
def two_outputs():
    """The first output is a plain class. The second is a rare one, behind a layer of its own."""
    keras.utils.set_random_seed(0)
    start, x = keras.Input((8,)), noise(1500, 8)
    hidden = layers.Dense(16, name="hidden")(Mystery(name="mystery")(start))
    outputs = [layers.Dense(3, name="kind")(start), layers.Dense(1, name="rare")(hidden)]
    model = keras.Model(start, outputs)
    scores = np.asarray(model(x)[1])
    model.get_layer("rare").kernel.assign(model.get_layer("rare").kernel * 3 / scores.std())
    model.get_layer("rare").bias.assign(-np.quantile(model(x)[1], [0.96]))
    kinds, rare = (np.asarray(each) for each in model(x))
    return model, (x, [kinds.argmax(-1), rare > 0])


@pytest.fixture(scope="module")
def run(two_outputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    return quick(*two_outputs, exports="keras", output_dir=folder, **PRUNING), folder


def test_every_output_is_reported(run):
    report = run[0].report
    titles = ["kind accuracy", "rare accuracy", "rare recall of class 1"]
    assert list(report["after"]["metrics"]) == titles
    assert report["files"]["keras"]["metrics"] == report["after"]["metrics"]
    assert all(f"model.keras {title}" in run[0].summary() for title in titles)
    assert report["after"]["metric"] == 1 > report["after"]["metrics"]["rare accuracy"]
    assert json_report.read(run[1] / "report.json")["metrics"] == report["metrics"]


def test_every_output_is_held_to_the_gate(run, two_outputs):
    lost = 100 * (1 - run[0].report["after"]["metrics"]["rare accuracy"])
    (fault,) = quick(*two_outputs, max_drop=lost - 0.1, **PRUNING).unmet
    assert f"The model loses {lost:.3g} ±" in fault and "of rare accuracy" in fault


def test_a_rare_classs_fall_is_shown_and_fails_a_gate_that_accuracy_passes(run, two_outputs):
    after = run[0].report["after"]
    assert any("recall of class 1 falls from 100.0%" in x for x in run[0].report["warnings"])
    assert after["recall"]["rare"]["1"] == after["metrics"]["rare recall of class 1"]
    lost, fallen = (
        100 * (1 - after["metrics"][f"rare {x}"]) for x in ("accuracy", "recall of class 1")
    )
    (fault,) = quick(*two_outputs, max_drop=lost + 0.1, **PRUNING).unmet
    assert fault.startswith("The model takes the rare recall of class 1 from 100.0% to")
    assert not quick(*two_outputs, max_drop=fallen + 0.1, **PRUNING).unmet


def test_a_search_by_the_drop_sees_a_rare_class_fall(run, two_outputs):
    job = job_for(*two_outputs)
    job = replace(job, data=replace(job.data, validation=job.data.train))
    drop = drop_judge(job)(job.net.with_model(run[0].model))
    assert drop.metric == "rare recall of class 1" and drop.value > 20


def test_the_sparsity_counts_the_weights_that_were_not_compressed(run):
    result = run[0]
    matrices = [w for w in result.model.get_weights() if w.ndim > 1]
    zeros = sum((w == 0).sum() for w in matrices) / sum(w.size for w in matrices)
    assert result.report["after"]["sparsity"] == pytest.approx(zeros)
    assert result.report["uncompressed"] == {"mystery/table": 64}
    assert "mystery/table (64)" in result.summary() and "mystery/table (64)" in result._repr_html_()


def test_the_default_drop_of_an_error_is_relative_and_a_miss_exits_with_4(
    tmp_path, monkeypatch, capsys
):
    """Even 8 bits multiply so small an error, though they add next to nothing to it."""
    model, x = chain((4,), layers.Dense(1)), 0.02 * noise(200, 4)
    model.layers[0].bias.assign([0.4])
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x_train=x, y_train=model(x) + 1e-6 * noise(200, 1, seed=1))
    given = f"--model {tmp_path}/model.keras --dataset {tmp_path}/data.npz --learner auto"
    given += f" --output_dir {tmp_path}/run --deploy packed --exports packed --finetune_steps 0"
    monkeypatch.setattr(sys, "argv", ["kerf", *given.split(), "--search", "uniform"])
    monkeypatch.setattr(cli, "configure_process", lambda verbose: None)
    with pytest.raises(SystemExit) as stop:
        cli.main()
    report, errors = json.loads((tmp_path / "run/report.json").read_text()), capsys.readouterr().err
    growth = 100 * (report["files"]["packed"]["metric"] / report["before"]["metric"] - 1)
    assert stop.value.code == 4 and "No size was shown to be within --max_drop 1" in errors
    assert f"error: the drop is too large. model.kerf loses {growth:.3g}%" in errors


def test_one_validation_sample_can_not_judge_a_drop():
    x = noise(60, 4)
    data = {"x_train": x[1:], "x_val": x[:1]}
    with pytest.raises(kerf.KerfError, match="needs at least 5; got 1"):
        quick(chain((4,), layers.Dense(3)), data, learner="auto", deploy="packed")


def test_a_built_in_nets_cache_tells_weights_and_losses_apart():
    x, y = noise(30, 3), np.arange(30) % 3
    model, smoothed = echo(x), keras.losses.CategoricalCrossentropy(True, label_smoothing=0.1)
    changes = [{"class_weight": "1:2"}, {"class_weight": "1:3"}, {"weights": y}, {"weights": y + 1}]
    changes += [{"ignore_label": 0}, {"loss": smoothed}, {"loss": type(smoothed)(True)}, {}, {}]
    changes += [{"loss": lambda truth, output: output}]
    *paths, own = (_cache_path(Settings(), job_with(model, x, y, **c), 5) for c in changes)
    assert len(set(paths)) == len(paths) - 1 and own is None
