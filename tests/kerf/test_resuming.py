"""--resume gives the same run or refuses, whatever form the difference comes in."""

import json

import keras
import numpy as np
import pytest
from keras import layers

import kerf
from kerf.config import flags
from kerf.config.checks import UserObjects, resolve
from kerf.utils.console import Console
from tests.helpers import chain, noise, quick, same_weights


@pytest.fixture(scope="module")
def given():
    keras.utils.set_random_seed(0)
    x = noise(200, 16)
    return chain((16,), layers.Dense(48, "relu"), layers.Dense(1, "sigmoid")), (x, x[:, 0] > 0)


@pytest.mark.parametrize(
    "run",
    [
        {"sparsity": 0.7, "exports": "serving"},
        {"learner": "auto", "max_bytes": 3200, "exports": "litert"},
    ],
)
def test_a_finished_run_that_exported_no_keras_model_builds_it_again(run, given, tmp_path):
    first = quick(*given, finetune_steps=5, output_dir=tmp_path, **run)
    again = kerf.compress(*given, output_dir=tmp_path, resume=True, quiet=True)
    assert same_weights(again.model, first.model) and again.model is again.model
    report = json.loads((tmp_path / "report.json").read_text())
    report["digests"]["result"] = "another"
    (tmp_path / "report.json").write_text(json.dumps(report))
    with pytest.raises(kerf.KerfError, match="gives other weights"):
        _ = kerf.compress(*given, output_dir=tmp_path, resume=True, quiet=True).model


def test_a_changed_flag_metric_or_loss_is_refused(given, tmp_path):
    def task(threshold=0.5, smoothing=0.0, power=2):
        def distance(truth, output):
            return keras.ops.abs(truth - output) ** power

        loss = keras.losses.BinaryCrossentropy(label_smoothing=smoothing)
        return {"metric": [keras.metrics.Precision(threshold), distance], "loss": loss}

    run = {"learner": "full-prec", "exports": "keras", "output_dir": tmp_path, "resume": True}
    first = quick(*given, seed=3, **run, **task())
    assert np.isclose(
        quick(*given, **run, **task()).report["after"]["metric"], first.report["after"]["metric"]
    )
    with pytest.raises(kerf.KerfError, match="has --seed 3, and this one 0"):
        quick(*given, seed=0, **run, **task())
    for change in ({"threshold": 0.8}, {"smoothing": 0.2}, {"power": 3}):
        with pytest.raises(kerf.KerfError, match="another loss or metric"):
            quick(*given, **run, **task(**change))


def test_an_old_run_for_a_microcontroller_resumes_with_its_latency_flags(tmp_path):
    (tmp_path / "report.json").touch()
    lines = [
        "# kerf-flags, version 2.",
        "--learner=full-prec",
        "--deploy=micro",
        "--latency_batch=8",
    ]
    (tmp_path / "flags.txt").write_text("\n".join(lines))
    settings = flags.parse(["--resume", f"--output_dir={tmp_path}"])
    assert resolve(settings, Console(quiet=True), UserObjects())[0].latency_batch == 8
