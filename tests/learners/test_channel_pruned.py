import json
import sys

import keras
import numpy as np
import pytest
from keras import layers

import kerf
from kerf import cli
from kerf.core.workload import Workload
from kerf.nets.net import Net
from kerf.nets.tree import hooked
from kerf.recovery.hints import Hint, HintLoss
from kerf.refit.elimination import Reader, eliminate, lasso_order, without_rows
from kerf.refit.statistics import Statistics
from kerf.targets.deployment import Deployment
from kerf.targets.registry import TARGETS
from tests.architectures import build
from tests.helpers import chain, chain_for, noise, quick, randomised, same_weights
from tests.random_graphs import random_model


def prune(model, data, **settings):
    return quick(model, data, learner="channel-pruned", **settings)


def learner_for(model, data, **settings):
    return chain_for(model, data, learner="channel-pruned", **settings).first


def reader(x, weights):
    statistics = Statistics([(x.T @ x / len(x))[None]], np.zeros((1, 12)), np.ones((1, 3)))
    return Reader(weights[None], statistics, np.arange(12).reshape(2, 6).T)


def test_selection_and_refit_match_brute_force_least_squares():
    x, weights = noise(300, 12) @ noise(12, 12, seed=1), noise(12, 3, seed=2)
    read = reader(x.astype(float), weights)

    def solve(gone):
        kept = np.setdiff1d(np.arange(12), read.rows[gone])
        best = np.linalg.lstsq(x[:, kept], x @ weights, rcond=None)[0]
        return (
            kept,
            best,
            np.square(x[:, kept] @ best - x @ weights).sum() / np.square(x @ weights).sum(),
        )

    order, errors = eliminate([read], 6)
    for count in range(1, 6):
        options = {c: solve([*order[: count - 1], c])[2] for c in order[count - 1 :]}
        assert order[count - 1] == min(options, key=options.get)
        assert errors[count] == pytest.approx(options[order[count - 1]], rel=1e-3)
    kept, best, _ = solve(order[:2])
    ours = without_rows(read.matrix, read.statistics, read.rows[order[:2]].ravel())
    np.testing.assert_allclose(ours[0, kept], best, atol=1e-3)


def test_lasso_drops_the_weakest_channels_first():
    strengths = np.array([5, 0.1, 20, 1, 0.01, 60])
    read = reader(noise(2000, 12), np.ones((12, 3)) * np.tile(strengths, 2)[:, None])
    assert lasso_order([read], 6).tolist() == np.argsort(strengths).tolist()


def test_duplicate_channels_go_at_almost_no_cost():
    model = chain((6,), layers.Dense(16, "relu"), layers.Dense(3))
    w1, b1, w2, b2 = randomised(model).get_weights()
    model.set_weights([np.tile(w1[:, :8], 2), np.tile(b1[:8], 2), w2, b2])
    data = noise(900, 6)
    errors = {
        c: prune(model, data, keep_flops=0.5, channel_criterion=c).report["after"]["metric"]
        for c in ("reconstruction", "l1")
    }
    assert errors["reconstruction"] < 0.01 < 0.05 < errors["l1"]


@pytest.mark.parametrize("criterion", ["reconstruction", "lasso", "l1"])
def test_the_result_is_within_budget_and_recovers(convnet, digits, criterion):
    result = prune(
        convnet,
        digits,
        keep_flops=0.4,
        channel_criterion=criterion,
        search="global",
        finetune_steps=80,
    )
    report = result.report
    assert 0.3 < report["after"]["flops"] / report["before"]["flops"] <= 0.4
    assert report["after"]["metric"] > 0.92
    assert all(count % 4 == 0 for count in result.plan.stages[0].levels.values())
    assert convnet.get_layer("stem").filters == 16


@pytest.mark.parametrize("seed", [2, 7])
def test_the_predicted_costs_are_those_of_the_cut_model(seed):
    model = randomised(random_model(seed))
    data = {"x_train": {name: noise(80, *t.shape[1:]) for name, t in model.input.items()}}
    report = prune(
        model, data, keep_flops=0.7, keep_params=0.6, search="sensitivity", finetune_steps=2
    ).report
    for flag, figure in (("keep_flops", "flops"), ("keep_params", "parameters")):
        gap = report["stages"][0]["budgets"][flag]
        assert report["after"][figure] / report["before"][figure] == pytest.approx(gap["reached"])
        assert gap["gap"] >= 0


def test_a_shift_that_the_refit_would_undo_is_not_scored(convnet, digits):
    scores = []
    for criterion in ("reconstruction", "l1"):
        learner = learner_for(convnet, digits, channel_criterion=criterion)
        learner.scorer.net.weights["digit/bias"].assign_add(np.arange(10, dtype=np.float32))
        scores.append(learner.scorer.comparison(())())
    assert scores[0] < 1e-5 and scores[1] > 0.5


def test_roll_outs_neither_rebuild_nor_retrace(convnet, digits, monkeypatch):
    learner = learner_for(convnet, digits, channel_multiple=1)
    assert learner.divergence((0, 0)).full < 1e-6
    for name in ("__call__", "copy"):
        monkeypatch.setattr(Net, name, lambda *_, **__: pytest.fail("a roll-out touched the model"))
    scores = [learner.divergence((level, level)).full for level in (1, 6, 12)]
    assert 0 < scores[0] < scores[1] < scores[2]


def test_a_plan_repeats_the_result_and_skipped_layers_keep_their_shape(convnet, digits, tmp_path):
    first = prune(convnet, digits, keep_params=0.6, skip_layers="digit", channel_criterion="lasso")
    assert same_weights(first.model.get_layer("digit"), convnet.get_layer("digit"))
    (tmp_path / "plan.json").write_text(first.plan.to_json())
    again = quick(convnet, digits, plan=tmp_path / "plan.json", skip_layers="digit")
    assert same_weights(first.model, again.model)


def test_a_budget_out_of_reach_names_the_least_possible(convnet, digits):
    # With 4 channels in both groups: (2304 + 2 * 9216 + 640) / (9216 + 2 * 147456 + 2560).
    with pytest.raises(kerf.KerfError, match=r"least that is possible is 0\.07\."):
        prune(convnet, digits, keep_flops=0.01)


def test_a_step_too_large_to_fit_is_traded_for_smaller_ones():
    """Every FLOP is in proportion to the residual stream, whose steps are an eighth each."""
    report = prune(build("Conv1D", 16), noise(60, 128, 6), keep_flops=0.7).report
    assert 0.67 < report["after"]["flops"] / report["before"]["flops"] <= 0.7


@pytest.mark.parametrize("name", ["U-Net", "Conv1D", "ViT"])
def test_other_architectures_are_cut_saved_and_converted(name, tmp_path):
    model = build(name)
    result = prune(
        model,
        noise(60, *model.input_shape[1:]),
        keep_flops=0.7,
        output_dir=tmp_path,
        exports="keras,litert",
    )
    assert 0.6 < result.report["after"]["flops"] / result.report["before"]["flops"] <= 0.7
    assert keras.saving.load_model(tmp_path / "model.keras").output_shape == model.output_shape
    files = result.report["files"]
    assert files["litert"]["bytes"] < files["litert"]["bytes_before"]


@pytest.mark.parametrize("runtime", [name for name, target in TARGETS.items() if target.timed])
@pytest.mark.parametrize("depthwise", [False, True])
def test_a_workload_runs_in_each_runtime(runtime, depthwise):
    output = TARGETS[runtime]().exporter.workload_runner(Workload(depthwise, 12, 9, 5, 5), 2, 1)()
    assert output == (None if runtime == "litert" else 9 if depthwise else 45)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("depthwise", [False, True])
def test_an_integer_workload_computes_in_integers(bits, depthwise):
    invoke = TARGETS["litert"]().exporter.workload_runner(
        Workload(depthwise, 12, 9, 5, 5, bits), 2, 1
    )
    invoke()
    output = invoke.__self__.get_tensor(3)
    assert output.dtype == np.int8 and (output == (10 if depthwise else 46)).all()


def test_a_table_from_another_machine_decides_the_plan(files, convnet, digits, tmp_path):
    path = tmp_path / "table.json"
    given = ["--model", files / "model.keras", "--dataset", files / "data.npz"]
    with pytest.MonkeyPatch.context() as patch:  # The times are replaced below.
        patch.setattr(sys, "argv", ["kerf", *map(str, given), f"--measure_latency={path}"])
        patch.setattr(cli, "configure_process", lambda _: None)
        patch.setattr("kerf.targets.deployment.fastest", lambda run, **_: (run(), 1.0)[1])
        cli.main()
    table = json.loads(path.read_text())
    # On this made-up machine, time is a layer's number of outputs, whatever its inputs.
    table["machine"] = "elsewhere"
    for key in table["milliseconds"]:
        table["milliseconds"][key] = int(key.split("out=")[1]) if "taps=9" in key else 0
    path.write_text(json.dumps(table))
    result = prune(
        convnet,
        digits,
        keep_latency=0.5,
        latency_table=path,
        output_dir=tmp_path / "run",
        exports="keras",
    )
    assert result.plan.stages[0].levels == {"stem": 8, "inner": 8}
    figures = result.report["stages"][0]["budgets"]["keep_latency"]
    assert (figures["reached"], figures["estimate"]) == (0.5, True)
    used = json.loads((tmp_path / "run/latency.json").read_text())
    floats = {key: ms for key, ms in table["milliseconds"].items() if not key.startswith("int")}
    assert used == {**table, "milliseconds": floats}
    # There, 8 bits take half the time, which leaves room for all the channels.
    for key in table["milliseconds"].keys() - floats.keys():
        table["milliseconds"][key] /= 2
    path.write_text(json.dumps(table))
    joint = quick(convnet, digits, learner="auto", keep_latency=0.6, latency_table=path)
    assert [(s.learner, set(s.levels.values())) for s in joint.plan.stages] == [
        ("mixed-quant", {8})
    ]
    with pytest.raises(kerf.KerfError, match="no timings for this model"):
        prune(
            chain((4,), layers.Dense(32), layers.Dense(2)),
            noise(50, 4),
            keep_latency=0.5,
            latency_table=path,
        )
    with pytest.raises(kerf.KerfError, match="--latency_batch 1"):
        prune(convnet, digits, keep_latency=0.5, latency_table=path, latency_batch=8)


def test_a_plan_that_the_exported_file_shows_too_slow_is_tightened(convnet, digits, monkeypatch):
    def milliseconds(_, loads):
        return [load.positions * load.taps * load.inputs * load.outputs for load in loads]

    shares = [0.7, 0.5]
    monkeypatch.setattr(Deployment, "milliseconds", milliseconds)
    monkeypatch.setattr(Deployment, "original_milliseconds", lambda _: 0)
    monkeypatch.setattr(Deployment, "measured_share", lambda *_: shares.pop(0))
    run = chain_for(convnet, digits, learner="channel-pruned", keep_latency=0.5, channel_multiple=1)
    levels, (trial,) = run.plan(learner := run.first)
    assert sum(levels.values()) < sum(learner.space.levels(trial.choice).values())
    assert shares == []


def test_hints_are_the_kept_channels_of_the_maps_that_everything_passes_through(convnet, digits):
    learner = learner_for(convnet, digits, channel_criterion="l1")
    job, compressed = learner.job, learner.apply({"stem": 8})
    kinds = [type(job.net.layers[path]) for path in compressed.hints]
    assert kinds == [layers.ReLU, layers.MaxPooling2D]
    stems = [net.layers["stem"].kernel.numpy() for net in (job.net, compressed.net)]
    for hint in compressed.hints.values():
        np.testing.assert_array_equal(stems[0][..., hint.kept], stems[1])
    inputs = [digits[0][:8]]
    errors = []
    for student, hints in (
        (job.net.copy(), {path: Hint(3, np.arange(16)) for path in compressed.hints}),
        (compressed.net, compressed.hints),
    ):
        loss = HintLoss(job.net, student, hints, inputs)
        with hooked(loss.hooks):
            student(inputs)
        errors.append(float(loss(lambda x: x)))
    assert errors[0] == 0 < errors[1] < 1
