"""What earlier releases promised. `tests/stored/release-N` holds files that each wrote."""

import importlib
import json
import shutil
from fnmatch import fnmatch

import keras
import numpy as np
import pytest

import kerf
from kerf.config import flags
from kerf.config.settings import DEFAULTS
from kerf.recovery import trainer
from kerf.rl_agents.ddpg import search
from tests.helpers import ROOT, chain, chain_for, same_weights

RELEASE = ROOT / "tests/stored/release-1"
SECOND = ROOT / "tests/stored/release-2"
THIRD = ROOT / "tests/stored/release-3"


@pytest.fixture(scope="module")
def original():
    return kerf.load(RELEASE / "original.kerf")


def test_the_released_program_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(RELEASE)
    importlib.import_module("program").main(tmp_path)
    assert (tmp_path / "half/report.json").is_file()


def test_every_released_flag_is_still_taken():
    released = json.loads((RELEASE / "flags.json").read_text())
    assert set(released["defaults"]) <= set(DEFAULTS)
    for alias, name in released["aliases"].items():
        value = 4 if "bits" in name else 0.5
        assert getattr(flags.parse([f"--{alias}={value}"]), name) == value


def test_a_finished_run_opens_whole(original, digits, tmp_path):
    folder = shutil.copytree(RELEASE / "finished", tmp_path / "run")
    stored = json.loads((folder / "report.json").read_text())
    result = kerf.compress(original, digits, output_dir=folder, resume=True, quiet=True)
    assert {key: result.report[key] for key in stored} == stored
    assert same_weights(result.model, kerf.load(folder))
    words = result.summary().split()
    released = (RELEASE / "summary.txt").read_text().split()
    assert [word for word in released if word.strip("-") and word not in words] == []
    assert "The plan: bits" in result._repr_html_()
    copy = result.export(tmp_path / "copy")
    assert {p.relative_to(copy) for p in copy.rglob("*")} >= {
        p.relative_to(RELEASE / "finished") for p in (RELEASE / "finished").rglob("*")
    }


def test_a_run_with_a_version_1_report_and_version_2_flags_opens_whole(original, digits, tmp_path):
    folder = shutil.copytree(SECOND / "finished", tmp_path / "run")
    result = kerf.compress(original, digits, output_dir=folder, resume=True, quiet=True)
    assert result.report == json.loads((folder / "report.json").read_text())
    assert result.summary() == (SECOND / "summary.txt").read_text().rstrip()
    assert "accuracy, 8-bit activations" in result._repr_html_()
    # The folder has only model.tflite, so the model is built again.
    kernel, wanted = (x.get_layer("hidden").kernel.numpy() for x in (result.model, original))
    assert not np.array_equal(kernel, wanted)
    np.testing.assert_allclose(kernel, wanted, atol=0.05)
    copy = result.export(tmp_path / "copy")
    assert "<img" in (folder / "report.html").read_text("utf-8")
    assert "<img" not in (copy / "report.html").read_text("utf-8")
    stored, copied = (flags.parse([f"--flagfile={x / 'flags.txt'}"]) for x in (folder, copy))
    assert stored == copied


def test_a_finished_run_can_be_overwritten(original, digits, tmp_path):
    folder = shutil.copytree(RELEASE / "finished", tmp_path / "run")
    given = {"learner": "full-prec", "exports": "keras", "overwrite": True, "quiet": True}
    kerf.compress(original, digits, output_dir=folder, **given)
    assert same_weights(keras.saving.load_model(folder / "model.keras"), original)
    assert not (folder / "model.kerf").exists() and not (folder / "serving").exists()


def test_stored_flags_agents_and_timings_serve_a_new_run(original, digits, monkeypatch):
    restored, named = [], search.named_plan
    monkeypatch.setattr(search, "named_plan", lambda *given: restored.append(1) or named(*given))
    folder = RELEASE / "finished"
    given = dict(vars(flags.parse([f"--flagfile={folder / 'flags.txt'}"])))
    del given["model"]
    given |= {"agent": folder, "latency_table": folder / "latency.json", "finetune_steps": 0}
    stages = kerf.compress(original, digits, **given | {"quiet": True}).report["stages"]
    assert "keep_latency" in stages[0]["budgets"]
    assert len(restored) == len(json.loads((folder / "agent.json").read_text())["agents"])


def test_a_stored_plan_applies(original, digits):
    stored = json.loads((RELEASE / "finished/plan.json").read_text())
    result = kerf.compress(
        original, digits, plan=RELEASE / "finished", finetune_steps=0, quiet=True
    )
    assert json.loads(result.plan.to_json())["stages"] == stored["stages"]


@pytest.mark.parametrize(
    ("release", "name", "left"),
    [
        (RELEASE, "weight-sparse", 6),
        (RELEASE, "chain", 6),
        (RELEASE, "auto", 6),
        (RELEASE, "full-prec", 6),
        (SECOND, "mixed-quant", 6),
        (SECOND, "channel-pruned", 6),
    ],
)
def test_a_killed_run_goes_on_from_its_trained_weights(
    release, name, left, original, digits, tmp_path, monkeypatch
):
    folder = shutil.copytree(release / f"killed-{name}", tmp_path / "run")
    unbroken, steps, move_to = release / f"unbroken-{name}", [], trainer._move_to
    monkeypatch.setattr(trainer, "_move_to", lambda *at: steps.append(at[1]) or move_to(*at))
    result = kerf.compress(original, digits, output_dir=folder, resume=True, quiet=True)
    assert result.report["recovery"]["steps"] == 16 and len(steps) == left
    ours, theirs = (json.loads((x / "plan.json").read_text())["stages"] for x in (folder, unbroken))
    assert [x["levels"] for x in ours] == [pytest.approx(x["levels"], 1e-12) for x in theirs]
    ours, theirs = (kerf.load(each)(digits[0]) for each in (folder, unbroken))
    assert np.mean(np.argmax(ours, axis=1) == np.argmax(theirs, axis=1)) > 0.9


@pytest.mark.skipif(
    "label_smoothing" not in keras.losses.SparseCategoricalCrossentropy().get_config(),
    reason="Keras 3.16 wrote the file, and an earlier Keras can't read its loss",
)
def test_a_stored_prepared_model_trains_on_and_is_finalized(digits):
    prepared = keras.saving.load_model(THIRD / "prepared.keras", {"": kerf.PreparedModel})
    answers = np.load(THIRD / "answers.npy")
    np.testing.assert_allclose(prepared(digits[0][: len(answers)]), answers, atol=0.02)
    assert prepared.step.numpy() == prepared.optimizer.iterations.numpy() == 29
    prepared.fit(*digits, verbose=0)
    after = kerf.finalize(prepared, digits).report["after"]
    assert after["sparsity"] >= 0.5 and after["metric"] > 0.8


def test_a_killed_search_among_fewer_widths_resumes(original, digits, tmp_path):
    """`--deploy serving` had 8 and 4 bits only, so the stored scores are of no use."""
    folder = shutil.copytree(RELEASE / "killed-serving", tmp_path / "run")
    report = kerf.compress(original, digits, output_dir=folder, resume=True, quiet=True).report
    assert 5.5 < report["stages"][0]["average_bits"] <= 6 and report["recovery"]["steps"] == 16
    assert report["files"]["serving"]["metric"] > report["before"]["metric"] - 0.02


def warning_for_an_agent_without(unknown, model, data, folder, **given):
    """The last warning of a run whose version 1 agent lacks the units that match `unknown`."""
    given["search"] = "ddpg"
    units = [unit.name for unit in chain_for(model, data, **given).first.units]
    agent = {"actor": [[[0]], [0]], "critic": [[[0]], [0]]}
    agent["units"] = [name for name in units if not fnmatch(name, unknown)]
    document = {"format": "kerf-agent", "version": 1, "agents": {given["learner"]: agent}}
    (folder / "agent.json").write_text(json.dumps(document))
    return chain_for(model, data, agent=str(folder), **given).execution.console.warnings[-1]


def test_an_agent_for_fewer_units_is_set_aside_with_a_warning(original, digits, tmp_path):
    given = {"learner": "auto", "deploy": "serving", "max_bytes": 20_000}
    warning = warning_for_an_agent_without("weight-sparse*", original, digits, tmp_path, **given)
    assert "starts without it" in warning


@pytest.mark.parametrize("learner", ["channel-pruned", "auto"])
def test_an_agent_from_before_heads_could_go_is_set_aside(learner, digits, tmp_path):
    model = chain(
        (8, 8, 1),
        keras.layers.Reshape((8, 8)),
        keras.layers.EinsumDense("btd,dhk->bthk", (8, 4, 4), "relu", name="split"),
        keras.layers.EinsumDense("bthk,hkd->btd", (8, 16), name="join"),
        keras.layers.Flatten(),
        keras.layers.Dense(24, "relu", name="wide"),
        keras.layers.Dense(10, "softmax"),
    )
    budget = {"max_bytes": 9_000} if learner == "auto" else {"keep_flops": 0.8}
    given = {"learner": learner, **budget}
    warning = warning_for_an_agent_without("*/heads", model, digits, tmp_path, **given)
    assert "starts without it" in warning
