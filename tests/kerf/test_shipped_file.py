"""The headline, the gate and the exit status all go by the file that ships."""

import json
import sys

import keras
import numpy as np
import pytest
from keras import layers

import kerf
from kerf import cli
from kerf.core.errors import MismatchError
from kerf.evaluation import scores
from kerf.nets.net import Net
from kerf.reports import json_report
from kerf.reports.page import page
from kerf.reports.summary import summary
from kerf.run import exports
from kerf.targets.exporter import ExportNotes
from kerf.utils.console import Console
from tests.helpers import chain, job_for, noise, quick

BOTH = {"learner": "full-prec", "exports": "keras,packed", "deploy": "packed"}


@pytest.fixture(scope="module")
def classifier():
    """The model is right on every sample."""
    keras.utils.set_random_seed(0)
    model, x = chain((6,), layers.Dense(12), layers.Dense(3, "softmax", name="kind")), noise(900, 6)
    y = np.argmax(model(x), -1)
    return model, {"train": (x[500:], y[500:]), "test": (x[:500], y[:500])}


@pytest.fixture(scope="module")
def regression():
    """The model's squared error is about 0.01, and the variance of its output about 1."""
    model, x = chain((1,), layers.Dense(1, kernel_initializer="ones")), noise(900, 1)
    return model, (x, x + 0.1 * noise(900, 1, seed=1))


@pytest.fixture
def spoil(monkeypatch):
    """Changes what model.kerf answers after its first check, as a fault in rare rows would."""
    write = exports.write_checked

    def install(change, **notes):
        def spoiled(target, net, folder, *rest, **named):
            predict, error, found = write(target, net, folder, *rest, **named)
            if target.name != "packed" or folder.name != "draft":
                return predict, error, found
            if change is None:
                raise MismatchError("its output 'kind' is off")
            return lambda x: change(x[0], *predict(x)), error, ExportNotes(**notes)

        monkeypatch.setattr(exports, "write_checked", spoiled)

    return install


def wrong_above(limit):
    return lambda x, output: [np.where(x[:, :1] > limit, np.roll(output, 1, -1), output)]


def status_of(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["kerf", "--quiet", *map(str, arguments)])
    monkeypatch.setattr(cli, "configure_process", lambda verbose: None)
    try:
        cli.main()
    except SystemExit as stop:
        return stop.code
    return 0


def test_the_headline_is_measured_on_the_deployed_file(classifier, spoil, tmp_path):
    x, y = classifier[1]["test"]
    spoil(wrong_above(np.sort(x[:, 0])[-5]))
    result = quick(*classifier, **BOTH)
    assert (result.report["shipped"], result.report["after"]["metric"]) == (None, 1)
    report = json_report.read(result.export(tmp_path) / "report.json")
    right, after = x[:, 0] <= np.sort(x[:, 0])[-5], report["after"]
    assert (report["version"], report["shipped"], report["unmet"]) == (2, "packed", {})
    assert (after["metric"], report["files"]["keras"]["metric"]) == (496 / 500, 1)
    assert after["likeness"] == {"kind": {"agreement": 496 / 500}}
    assert after["recall"] == {"kind": {str(c): right[y == c].mean() for c in range(3)}}
    error = report["metrics"]["accuracy"]["standard_error"]
    assert error == pytest.approx(right.std() / 500**0.5, rel=0.5)
    assert "measured on model.kerf" in result.summary() and "Recall by class" in page(report)


@pytest.mark.parametrize("change", [wrong_above(1.0), None])
def test_a_file_that_does_not_match_is_left_out_and_raises(change, classifier, spoil, tmp_path):
    spoil(change)
    with pytest.raises(kerf.MismatchError, match=r"model\.kerf is not written") as caught:
        quick(*classifier, output_dir=tmp_path, **BOTH)
    assert not (tmp_path / "model.kerf").exists() and (tmp_path / "model.keras").is_file()
    assert caught.value.result.unmet == [str(caught.value)]
    assert list(json_report.read(tmp_path / "report.json")["unmet"]) == ["model.kerf"]
    with pytest.raises(kerf.MismatchError):
        quick(*classifier, output_dir=tmp_path, resume=True)
    with pytest.raises(kerf.MismatchError):
        quick(*classifier, **BOTH).export(tmp_path / "again")


def test_a_mismatch_of_the_only_file_exits_with_5(files, spoil, tmp_path, monkeypatch):
    spoil(lambda x, output: [output[:, ::-1]])
    given = [f"--model={files}/model.keras", f"--dataset={files}/data.npz", "--learner=full-prec"]
    assert status_of(monkeypatch, *given, "--exports=packed", f"--output_dir={tmp_path}") == 5
    assert not (tmp_path / "model.kerf").exists() and (tmp_path / "report.html").is_file()


@pytest.mark.parametrize(
    ("step", "demanded", "written"), [(0.02, False, True), (0.5, False, False), (0.5, True, True)]
)
def test_values_may_have_a_steps_error_only_where_integers_are_demanded(
    step, demanded, written, regression, spoil, tmp_path
):
    spoil(lambda x, output: [np.round(output / step) * step], integers_demanded=demanded)
    try:
        quick(*regression, output_dir=tmp_path, **BOTH)
    except kerf.MismatchError as error:
        assert "mean_squared_error" in str(error)
    assert (tmp_path / "model.kerf").exists() == written


def test_an_output_without_labels_must_match_too(spoil, tmp_path):
    start, x = keras.Input((4,)), noise(300, 4)
    outputs = [layers.Dense(2, "softmax", name="kind")(start), layers.Dense(4, name="box")(start)]
    spoil(lambda x, kind, box: [kind, box + box.std() / 4])
    with pytest.raises(kerf.MismatchError, match="its box relative_deviation"):
        quick(keras.Model(start, outputs), (x, {"kind": x[:, 0] > 0}), output_dir=tmp_path, **BOTH)


@pytest.mark.parametrize(("room", "passes"), [(1 << 20, 1), (0, 2)])
def test_the_original_runs_once_if_its_answers_fit(room, passes, classifier, monkeypatch):
    job, rows, predict = job_for(*classifier), [], Net.predict
    monkeypatch.setattr(scores, "_KEPT_BYTES", room)
    monkeypatch.setattr(Net, "predict", lambda net, x: rows.append(len(x[0])) or predict(net, x))
    monkeypatch.setattr(type(job.profile), "batch_size", lambda *_: 100)
    examiner = scores.Examiner(job, Console(quiet=True))
    examiner.measure(examiner.original, job.data.test, "original")
    examiner.measure(lambda x: predict(job.net, x), job.data.test, "file")
    assert sum(rows) == 2 + 500 * passes  # Two rows trace the model.


def test_a_model_that_loses_too_much_is_not_published(convnet, digits, tmp_path):
    given = {"exports": "serving", "serving_dir": tmp_path / "live", "output_dir": tmp_path / "run"}
    result = quick(convnet, digits, sparsity=0.998, **given)
    assert "--serving_dir allows 1" in result.report["unmet"]["max_drop"]
    assert not (tmp_path / "live").exists() and (tmp_path / "run/serving/1").is_dir()
    assert "--max_drop" not in (tmp_path / "run/flags.txt").read_text()
    assert "gets no version" in (tmp_path / "run/report.html").read_text("utf-8")


def test_the_gate_holds_a_plan_under_auto_and_exits_with_4(files, tmp_path, monkeypatch):
    stage = {"learner": "weight-sparse", "levels": dict.fromkeys(["stem", "inner", "digit"], 0.97)}
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"format": "kerf-plan", "version": 1, "stages": [stage]}))
    given = [f"--model={files}/model.keras", f"--dataset={files}/data.npz", f"--plan={plan}"]
    given += ["--learner=auto", "--finetune_steps=0", "--exports=keras", "--overwrite"]
    given += [f"--output_dir={tmp_path}/run", "--calibration_samples=64"]
    assert [status_of(monkeypatch, *given, f"--max_drop={x}") for x in (1, 100)] == [4, 0]


def test_a_time_is_checked_under_a_plan_or_said_not_to_be(classifier, tmp_path):
    (tmp_path / "plan.json").write_text(quick(*classifier, sparsity=0.1).plan.to_json())
    given = {"learner": "auto", "plan": tmp_path / "plan.json", "keep_latency": 1e-6}
    checked = quick(*classifier, exports="litert", output_dir=tmp_path / "run", **given)
    assert list(checked.report["unmet"]) == ["keep_latency"]
    warnings = quick(*classifier, exports="keras", **given).report["warnings"]
    assert any(text.startswith("--keep_latency has no effect") for text in warnings)


def test_the_gate_changes_no_result_and_judges_only_the_deployed_file(classifier, spoil, tmp_path):
    bits = {"learner": "mixed-quant", "average_bits": 3}
    assert quick(*classifier, max_drop=50, **bits).plan == quick(*classifier, **bits).plan
    spoil(wrong_above(np.sort(classifier[1]["test"][0][:, 0])[-5]))
    given = {"learner": "full-prec", "max_drop": 0.5, "overwrite": True, "output_dir": tmp_path}
    (fault,) = quick(*classifier, exports="keras,packed", **given).unmet
    assert fault.startswith("model.kerf loses 0.8")
    assert not quick(*classifier, exports="litert,packed", deploy="litert", **given).unmet


def test_the_ranges_of_ports_and_the_kinds_of_activations_are_shown(classifier, spoil, tmp_path):
    ports = [{"name": "amount", "side": "input", "low": -2.5, "high": 417.25}]
    figures = {"port_ranges": ports, "activations": {"int8": 3, "int16": 0, "float32": 1}}
    spoil(lambda x, output: [output], figures=figures)
    report = quick(*classifier, output_dir=tmp_path, **BOTH).report
    for text in (summary(report), page(report)):
        assert all(part in text for part in ("amount", "-2.5", "417.25", ": 3 int8, 1 float32."))


def test_layers_that_a_plan_does_not_name_are_listed_with_their_share(tmp_path):
    stack = [layers.Dense(n, use_bias=False, name=name) for name, n in (("old", 4), ("new", 12))]
    stage = {"learner": "uniform-quant", "levels": {"old": 8}}
    document = {"format": "kerf-plan", "version": 1, "stages": [stage]}
    (tmp_path / "plan.json").write_text(json.dumps(document))
    result = quick(chain((4,), *stack), noise(60, 4), plan=tmp_path)
    assert "Left alone:\n  new: the plan doesn't name it" in result.summary()
    assert any("name new, so uniform-quant leaves 75%" in x for x in result.report["warnings"])


@pytest.mark.parametrize("deploy", ["micro", "ethos-u"])
@pytest.mark.parametrize("flag", ["latency_batch", "latency_threads"])
def test_a_microcontroller_refuses_a_batch_or_threads(deploy, flag):
    with pytest.raises(kerf.KerfError, match=f"--{flag} is 1; got 4"):
        kerf.compress("lenet", learner="uniform-quant", deploy=deploy, **{flag: 4})
