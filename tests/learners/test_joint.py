import json
import shlex

import numpy as np
import pytest
from keras import layers

import kerf
from kerf.commands.inspect import inspection
from kerf.config import flags
from kerf.config.checks import UserObjects, resolve
from kerf.evaluation.drop import drop_judge
from kerf.rl_agents.ddpg.agent import Agent
from kerf.utils.console import Console
from tests.helpers import ROOT, Subclassed, chain, job_for, noise, quick


@pytest.mark.parametrize(
    ("deploy", "file", "budget", "methods"),
    [
        ("packed", "model.kerf", 3300, {"channel-pruned", "weight-sparse", "mixed-quant"}),
        ("litert", "model.tflite", 5600, {"channel-pruned", "mixed-quant"}),
    ],
)
def test_the_written_file_is_just_within_its_bytes(
    deploy, file, budget, methods, convnet, digits, tmp_path
):
    given = {"max_bytes": budget, "deploy": deploy, "exports": deploy, "output_dir": tmp_path}
    result = quick(convnet, digits, learner="auto", finetune_steps=40, **given)
    assert 0.85 * budget < (tmp_path / file).stat().st_size <= budget
    assert not result.unmet
    assert {stage.learner for stage in result.plan.stages} == methods
    assert result.report["files"][deploy]["metric"] > 0.8


def test_max_drop_keeps_the_smallest_try_that_passes_with_its_margin(convnet, digits):
    result = quick(convnet, digits, learner="auto", max_drop=4, deploy="packed", search="global")
    stage = result.report["stages"][0]
    passed = [each for each in stage["tries"] if each["drop"] + 2 * each["margin"] <= 4]
    assert 0 < len(passed) <= len(stage["tries"]) <= 3
    smallest = min(passed, key=lambda each: each["share_of_8_bits"])
    failed = [each["share_of_8_bits"] for each in stage["tries"] if each not in passed]
    spent = smallest["drop"] + 2 * smallest["margin"] > 0.5 * 4
    assert spent or max(failed) > 0.75 * smallest["share_of_8_bits"]
    job = job_for(convnet, digits)
    kept = drop_judge(job)(job.net.with_model(result.model))
    assert kept.value == pytest.approx(smallest["drop"], abs=1e-3)
    assert any("cut from x_train" in warning for warning in result.report["warnings"])
    test = job.data.test.take(slice(None))
    (x,), (y,) = test.inputs, test.labels
    before, after = (np.argmax(model(x), -1) == y for model in (convnet, result.model))
    losses = 100 * (before.astype(float) - after)
    assert stage["budgets"]["max_drop"]["reached"] == pytest.approx(losses.mean())
    assert losses.mean() <= 4 + losses.std() / len(losses) ** 0.5
    assert bool(result.unmet) == (losses.mean() > 4)


def test_held_out_labels_judge_a_drop_directly(convnet, digits):
    x, y = digits
    job = job_for(convnet, {"train": (x[:1000], y[:1000]), "val": (x[1000:], y[1000:])})
    net = job.net.copy()
    net.weights["digit/bias"].assign_add(np.eye(10, dtype=np.float32)[0] * 8)
    right = [each.predict([x[1000:]])[0].argmax(-1) == y[1000:] for each in (job.net, net)]
    losses = 100 * (right[0].astype(float) - right[1])
    drop = drop_judge(job)(net)
    assert not drop.by_agreement and drop.value == pytest.approx(losses.mean())
    assert drop.margin == pytest.approx(losses.std() / len(losses) ** 0.5, rel=0.5)


def test_a_subclassed_model_is_opened_for_every_method():
    model, x = Subclassed(), noise(200, 64)
    model(x[:1])
    result = quick(model, x, learner="auto", max_bytes=1100, deploy="packed")
    assert not result.report["unmet"] and result.plan.stages[-1].learner == "mixed-quant"
    assert "Channels" not in result.report["stages"][0]["skipped"]


def test_a_sweep_saves_plans_that_give_its_points(convnet, digits, tmp_path):
    given = {"learner": "mixed-quant", "activation_bits": 32, "exports": "packed"}
    first, second = tmp_path / "first", tmp_path / "second"
    searching = {"sweep": True, "sweep_points": 3, "search": "sensitivity"}
    quick(convnet, digits, output_dir=first, **searching, **given)
    points = json.loads((first / "report.json").read_text())["sweep"]
    assert len(points) == 3 and points[0]["bytes"] > points[1]["bytes"] > points[2]["bytes"]
    assert "The trade-off" in (first / "report.html").read_text()
    again = quick(convnet, digits, plan=first / points[2]["plan"], output_dir=second, **given)
    figures = again.report["files"]["packed"]
    assert (figures["bytes"], figures["metric"]) == (points[2]["bytes"], points[2]["metric"])


def test_a_sweep_searches_at_every_point_for_a_learner_that_could_take_one_width():
    model = chain((24,), *(layers.Dense(width, "tanh") for width in (24, 20, 16, 12)))
    given = {"learner": "non-uniform-quant", "average_bits": 4, "activation_bits": 32}
    points = quick(model, noise(200, 24), sweep=True, sweep_points=5, **given).report["sweep"]
    sizes = [point["bytes"] for point in points]
    assert len(sizes) == 5 and sizes == sorted(sizes, reverse=True) and sizes[0] > sizes[-1]


def test_an_agent_for_other_layers_or_a_damaged_one_is_refused(convnet, digits, tmp_path):
    searching = {"search": "ddpg", "agent": ROOT / "tests/stored/agent-v1.json"}
    with pytest.raises(kerf.KerfError, match="on other layers"):
        quick(convnet, digits, learner="channel-pruned", **searching)
    (tmp_path / "agent.json").write_text('{"format": "kerf-agent", "version": 1, "agents": [1]}')
    with pytest.raises(kerf.KerfError, match="damaged"):
        quick(convnet, digits, **searching | {"agent": tmp_path})


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_agent_still_starts_a_search(version, convnet, digits, monkeypatch):
    restored, restore = [], Agent.restore
    monkeypatch.setattr(Agent, "restore", lambda *given: restored.append(1) or restore(*given))
    stored = {"agent": ROOT / f"tests/stored/agent-v{version}.json", "ddpg_hidden": "4"}
    result = quick(convnet, digits, sparsity=0.7, search="ddpg", rollouts=13, **stored)
    sources = {trial["source"] for trial in result.report["stages"][0]["trials"]}
    assert "saved agent" in sources if version == 1 else restored == [1]


def test_inspect_accounts_for_the_model_and_suggests_commands_that_parse(files):
    given = ["--inspect", f"--model={files}/model.keras", f"--dataset={files}/data.npz"]
    console = Console(quiet=True)
    text = inspection(resolve(flags.parse(given), console, UserObjects())[0], console)
    row = next(line.split() for line in text.splitlines() if line.startswith("inner"))
    # 2,304 of 7,418 weights, and 2,304 x 64 of 306,688 multiplications.
    assert row[:4] == ["inner", "3x3x16x16", "31.1%", "48.1%"] and float(row[5]) > 0
    assert "digit: its channels stay" in text
    commands = [shlex.split(line, comments=True) for line in text.splitlines() if "  kerf " in line]
    assert len(commands) == 3
    for command in commands:
        settings = resolve(flags.parse(command[1:]), console, UserObjects())[0]
        assert (settings.learner, settings.model) == ("auto", f"{files}/model.keras")
