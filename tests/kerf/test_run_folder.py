import json
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from tensorflow.python.tools.saved_model_utils import get_meta_graph_def

import kerf
from kerf.config import flags
from kerf.targets.keras.exporter import KerasExporter
from kerf.targets.litert.exporter import LiteRTExporter
from tests.helpers import ROOT, quick, same_weights


@pytest.fixture(scope="module")
def run(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "out"
    command = [sys.executable, "main.py", "--learner", "weight-sparse", "--sparsity", "0.85"]
    command += ["--model", files / "model.keras", "--dataset", files / "data.npz"]
    command += ["--rollouts=12", "--finetune_steps=25", "--seed=3", "--output_dir", folder]
    command += ["--exports=keras,litert,packed,serving"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder, done


def test_the_command_prints_the_plan_and_the_table_without_log_noise(run):
    folder, done = run
    names = {"model.keras", "model.tflite", "model.kerf", "serving"}
    names |= {"plan.json", "report.json", "flags.txt", "report.html", "request.json"}
    assert {path.name for path in folder.iterdir()} == {*names, "agent.json", "kerf-files.json"}
    assert all(word in done.stdout for word in ("inner", "before", "after", "model.tflite bytes"))
    assert f"source={folder}/serving," in done.stdout
    assert f"curl -d @{folder}/request.json" in done.stdout
    lines = [line for line in done.stderr.splitlines() if line.strip()]
    ours = (" parameters, gives ", " left]", "Fine-tuning did no better")
    assert [line for line in lines if not any(part in line for part in ours)] == []


def test_the_files_agree_in_the_stock_runtimes_and_are_smaller(run, digits):
    folder, x = run[0], digits[0][:7]
    runner = Interpreter(model_path=str(folder / "model.tflite")).get_signature_runner(
        "serving_default"
    )
    wanted = keras.saving.load_model(folder / "model.keras")(x)
    np.testing.assert_allclose(runner(image=x)["digit"], wanted, atol=1e-4)
    signature = get_meta_graph_def(str(folder / "serving/1"), "serve").signature_def[
        "serving_default"
    ]
    assert (list(signature.inputs), list(signature.outputs)) == (["image"], ["digit"])
    assert signature.inputs["image"].tensor_shape.dim[0].size == -1
    report = json.loads((folder / "report.json").read_text())
    litert = report["files"]["litert"]
    assert (
        litert["bytes"] == (folder / "model.tflite").stat().st_size < 0.5 * litert["bytes_before"]
    )
    assert {round(f["metric"], 4) for f in report["files"].values()} == {
        round(report["after"]["metric"], 4)
    }


def test_the_flagfile_holds_the_run(run, files):
    settings = flags.parse(["--flagfile", str(run[0] / "flags.txt")])
    assert (settings.sparsity, settings.seed, settings.rollouts) == (0.85, 3, 12)
    assert (settings.model, settings.output_dir) == (str(files / "model.keras"), None)


def test_a_seed_repeats_its_result_and_so_does_its_plan(convnet, digits, tmp_path):
    common = {"finetune_steps": 150, "seed": 1, "search": "ddpg"}
    first, second = (quick(convnet, digits, sparsity=0.96, rollouts=10, **common) for _ in range(2))
    assert first.report["recovery"]["kept"]
    assert first.plan == second.plan
    assert same_weights(first.model, second.model)
    (tmp_path / "plan.json").write_text(first.plan.to_json(), encoding="utf-16")
    again = quick(convnet, digits, plan=tmp_path / "plan.json", **common)
    assert again.report["stages"][0]["trials"] == []
    assert same_weights(first.model, again.model)


def test_an_earlier_run_is_replaced_only_when_asked(run, convnet, digits, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(kerf.KerfError, match="--overwrite"):
        quick(convnet, digits, output_dir=folder)
    with pytest.raises(kerf.KerfError, match="its own model"):
        quick(folder / "model.keras", digits, output_dir=folder, overwrite=True)
    quick(convnet, digits, output_dir=folder, overwrite=True, exports="keras")
    assert (folder / "notes.txt").read_text() == "mine"
    assert not (folder / "model.tflite").exists()


def test_a_file_that_differs_from_the_model_fails_the_run_and_loses_nothing(
    run, convnet, digits, tmp_path, monkeypatch
):
    folder = shutil.copytree(run[0], tmp_path / "run")
    result = quick(convnet, digits, exports="keras")
    monkeypatch.setattr(KerasExporter, "load", lambda *_: lambda x: [np.zeros((len(x[0]), 10))])
    with pytest.raises(kerf.KerfError, match="differs from the model"):
        result.export(folder, overwrite=True)
    assert (folder / "model.keras").read_bytes() == (run[0] / "model.keras").read_bytes()
    assert len(list(folder.iterdir())) == 11


def test_a_format_that_cannot_hold_the_model_is_skipped_with_the_reason(
    convnet, digits, tmp_path, monkeypatch
):
    def refuse(*_):
        raise ValueError("no such op")

    monkeypatch.setattr(LiteRTExporter, "write", refuse)
    files = quick(convnet, digits, output_dir=tmp_path).report["files"]
    assert files["litert"] == {"skipped": "no such op"}
    assert (tmp_path / "model.keras").is_file()
