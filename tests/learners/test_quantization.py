import re

import keras
import numpy as np
import pytest
from keras import layers

import kerf
from kerf.nets.folding import fold_batch_norms
from kerf.recovery.levels import Codebook
from tests.helpers import (
    Mystery,
    Subclassed,
    chain,
    chain_for,
    job_for,
    noise,
    quick,
    randomised,
    same_weights,
)


def quantized(model, data, learner="uniform-quant", **settings):
    return quick(model, data, learner=learner, **settings)


def most_values(rows):
    return max(len(np.unique(row)) for row in rows)


def divergence(model, original, x):
    ours, theirs = np.asarray(model(x)) + 1e-12, np.asarray(original(x)) + 1e-12
    return float((theirs * np.log(theirs / ours)).sum(axis=1).mean())


def test_folding_keeps_the_function_and_only_folds_where_that_is_exact():
    image, shared = keras.Input((6, 6, 4)), layers.Conv2D(4, 1)
    inner = chain((6, 6, 4), layers.Conv2D(4, 1, groups=2), layers.BatchNormalization(name="in"))
    x = inner(image)
    for name, layer in {
        "depthwise": layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, use_bias=False),
        "separable": layers.SeparableConv2D(4, 3, padding="same"),
        "transposed": layers.Conv2DTranspose(4, 3, padding="same", use_bias=False),
        "activated": layers.Conv2D(4, 1, activation="relu"),
        "shared": shared,
        "constrained": layers.Conv2D(4, 1, kernel_constraint="max_norm"),
    }.items():
        x = layers.BatchNormalization(name=name, scale=name != "separable")(layer(x))
    read_twice = layers.Dense(4)(shared(x))
    x = layers.Dense(3)(read_twice + layers.BatchNormalization(name="branch")(read_twice))
    model = randomised(keras.Model(image, layers.BatchNormalization(name="output")(x)))
    job = job_for(model, x := noise(16, 6, 6, 4))
    net, folded = fold_batch_norms(job.net, {kernel.path for kernel in job.kernels})
    assert folded == [f"{inner.name}/in", "depthwise", "separable", "transposed"]
    np.testing.assert_allclose(net.model(x), model(x), atol=1e-4)


def test_each_output_channel_of_every_kind_of_kernel_has_a_grid_of_its_own():
    model = chain(
        (6, 6, 3),
        layers.Conv2D(6, 3, padding="same"),
        layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2),
        layers.Conv2DTranspose(5, 2, 2),
        layers.GlobalAveragePooling2D(),
        layers.Dense(7),
    )
    result = quantized(model, noise(64, 6, 6, 3), weight_bits=2)
    plain, depthwise, transposed, dense = (w for w in result.model.get_weights() if w.ndim > 1)
    for rows in (
        plain.reshape(-1, 6).T,
        depthwise.reshape(9, 12).T,
        transposed.transpose(2, 0, 1, 3).reshape(5, -1),
        dense.T,
    ):
        steps = [np.abs(row[row != 0]).min() for row in rows]
        assert len(set(steps)) == len(rows)
        assert set(np.unique(rows / np.array(steps)[:, None])) <= {-2, -1, 0, 1}


def test_a_tensor_or_a_bucket_can_share_the_step():
    model, x = chain((96,), layers.Dense(5)), noise(200, 96)
    whole = quantized(model, x, weight_bits=3, granularity="tensor").model.get_weights()[0]
    assert 4 < len(np.unique(whole)) <= 8
    options = {"weight_bits": 3, "granularity": "bucket", "bucket_size": 32, "finetune_steps": 2}
    columns = quantized(model, x, **options).model.get_weights()[0].T
    assert most_values(columns.reshape(-1, 32)) <= 8 < most_values(columns)


def test_the_one_shot_mode_keeps_far_more_than_rounding_to_the_nearest(convnet, digits):
    naive = keras.models.clone_model(convnet)
    steps = [abs(w).reshape(-1, w.shape[-1]).max(0) / 3 for w in convnet.get_weights()]
    pairs = zip(convnet.get_weights(), steps, strict=True)
    naive.set_weights([np.rint(w / step) * step if w.ndim > 1 else w for w, step in pairs])
    ours = quantized(convnet, digits, weight_bits=3).model
    assert "norm" not in [layer.name for layer in ours.layers]
    assert divergence(ours, convnet, digits[0]) < 0.3 * divergence(naive, convnet, digits[0])


@pytest.mark.parametrize("learner", ["uniform-quant", "non-uniform-quant"])
def test_fine_tuning_helps_and_stays_on_learned_levels(convnet, digits, learner):
    common = {
        "weight_bits": 2,
        "granularity": "tensor",
        "distill_weight": 1.0,
        "activation_bits": 32,
        "calibration_samples": 2,  # A poor start: from a good one, this net has little to win.
    }
    before, after = (
        quantized(convnet, digits, learner, finetune_steps=n, **common).model for n in (0, 200)
    )
    assert divergence(after, convnet, digits[0]) < 0.9 * divergence(before, convnet, digits[0])
    old, new = (np.unique(model.get_layer("inner").kernel) for model in (before, after))
    assert len(new) == 4 and not np.array_equal(old, new)


def test_nested_shared_recurrent_and_unknown_layers():
    tokens, shared = keras.Input((5,), dtype="int32"), layers.Dense(24, name="shared")
    x = shared(shared(layers.Embedding(40, 24, name="table")(tokens)))
    x = layers.MultiHeadAttention(2, 12, name="attention")(x, x)
    x = layers.LSTM(24, name="memory")(Mystery(name="mystery")(x))
    model = keras.Model(tokens, chain((24,), layers.Dense(24), layers.Dense(3, name="last"))(x))
    data = np.random.default_rng(0).integers(40, size=(100, 5))
    result = quantized(model, data, weight_bits=3, skip_layers="last", finetune_steps=2)
    (stage,) = result.report["stages"]
    assert len(stage["units"]) == 9 and len(stage["skipped"]) == 2
    for weight in result.model.weights:
        if len(weight.shape) == 2 and "bias" not in weight.name:
            left_alone = "mystery" in weight.path or "last" in weight.path
            assert (most_values(weight.numpy().T) > 8) == left_alone, weight.path


def test_a_subclassed_model_is_quantized():
    model, x = Subclassed(), noise(100, 20)
    model(x)
    result = quantized(model, x, weight_bits=3, finetune_steps=2)
    assert most_values(result.model.blocks[0].kernel.numpy().T) <= 8


@pytest.fixture(scope="module")
def mlp():
    """A plan's size and its repetition need no trained net, so this one is quick."""
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(size, "relu") for size in (64, 48, 32)]
    return chain((32,), *stack, layers.Dense(4)), noise(200, 32)


@pytest.mark.parametrize("learner", ["mixed-quant", "non-uniform-quant"])
def test_the_agent_meets_the_average_and_its_plan_repeats(mlp, tmp_path, learner):
    options = {"search": "ddpg", "rollouts": 7, "ddpg_hidden": "8", "average_bits": 2.6}
    result = quantized(*mlp, learner, **options)
    (stage,) = result.report["stages"]
    bits, sizes = ([unit[key] for unit in stage["units"]] for key in ("level", "parameters"))
    assert 2.2 < np.average(bits, weights=sizes) <= 2.6 and len(set(bits)) > 1
    assert "ddpg" in {trial["source"] for trial in stage["trials"]}
    (tmp_path / "plan.json").write_text(result.plan.to_json())
    assert same_weights(quick(*mlp, plan=tmp_path).model, result.model)


def test_only_widths_that_the_deployed_file_stores_are_searched(mlp):
    result = quantized(*mlp, "mixed-quant", average_bits=6, deploy="litert")
    assert set(result.plan.stages[0].levels.values()) == {4, 8}


@pytest.mark.parametrize(
    ("learner", "deploy", "budget", "steps"),
    [
        ("mixed-quant", "packed", 4500, 10),
        ("mixed-quant", "litert", 9000, 0),
        ("mixed-quant", "serving", 13_500, 0),
        ("non-uniform-quant", "serving", 13_500, 0),
    ],
)
def test_the_file_keeps_within_max_bytes(mlp, learner, deploy, budget, steps):
    run = chain_for(*mlp, learner=learner, deploy=deploy, max_bytes=budget, finetune_steps=steps)
    result = run.run()
    net, weights = result.compressed.net, result.compressed.quantized(run.job)
    assert 0.85 * budget < run.deployment.file_bytes(net, weights) <= budget
    assert result.stages[0]["average_bits"] < 8


@pytest.mark.parametrize("learner", ["mixed-quant", "auto"])
@pytest.mark.parametrize("deploy", ["packed", "serving"])
def test_a_size_out_of_reach_is_refused_with_the_least_that_is_possible(mlp, learner, deploy):
    given = {"learner": learner, "deploy": deploy}
    with pytest.raises(kerf.KerfError, match="200 is out of reach") as refusal:
        chain_for(*mlp, max_bytes=200, **given).first.make_space()
    least = int(re.findall(r"needs about ([\d,]*\d)", str(refusal.value))[0].replace(",", ""))
    space = chain_for(*mlp, max_bytes=least, **given).first.make_space()
    assert space.fits(space.harshest) and not space.fits(0 * space.harshest)


def test_a_codebook_stays_within_its_weights_keras_constraint():
    weight = keras.Variable([0.0, 0.1, 0.5, 1.0], trainable=False)
    codebook = Codebook(3, 0.01, has_zero=False, bounded=True).holding([-9.0, 40.0, 120.0])
    codebook.advance(weight.value, 1.0, 10.0)
    np.testing.assert_allclose(codebook.project(weight.numpy()), [0, 0, 0.4, 1], atol=1e-6)
