import keras
import numpy as np
import pytest
from keras import layers

import kerf
from kerf.recovery.compressed import Compressed
from kerf.recovery.fine_tuning import distill_weight
from kerf.recovery.hints import whole_hints
from tests.helpers import (
    Mystery,
    Subclassed,
    chain,
    chain_for,
    job_for,
    noise,
    quick,
    same_weights,
    zero_share,
)


@pytest.mark.parametrize("schedule", ["one-shot", "polynomial"])
@pytest.mark.parametrize("steps", [0, 1, 9])
def test_the_zeros_reach_the_target_however_few_the_steps(convnet, digits, schedule, steps):
    result = quick(convnet, digits, sparsity=0.83, finetune_steps=steps, sparsity_schedule=schedule)
    assert 0.83 <= zero_share(result.model) < 0.832


@pytest.mark.parametrize(("steps", "gradual"), [(199, False), (200, True)])
def test_masks_tighten_by_default_only_in_runs_long_enough(convnet, digits, steps, gradual):
    learner = chain_for(convnet, digits, finetune_steps=steps).first
    start = learner.for_training(learner.apply(levels := {"inner": 0.9}), levels, steps)
    zeros = np.mean(start.model.get_layer("inner").kernel.numpy() == 0)
    assert zeros == pytest.approx(1 - 0.1**0.5 if gradual else 0.9, abs=0.001)


@pytest.mark.parametrize("schedule", ["one-shot", "polynomial"])
def test_fine_tuning_wins_accuracy_back_under_the_mask(convnet, digits, schedule):
    before = convnet.get_weights()
    common = {"sparsity": 0.96, "search": "sensitivity", "sparsity_schedule": schedule}
    refitted, tuned = (quick(convnet, digits, finetune_steps=n, **common) for n in (0, 600))
    errors = [1 - result.report["after"]["metric"] for result in (refitted, tuned)]
    # The errors are some twenty samples, so the divergence is the steadier measure.
    assert errors[1] < errors[0]
    recovery = tuned.report["recovery"]
    assert recovery["divergence_after"] < 0.8 * recovery["divergence_before"]
    assert zero_share(tuned.model) >= 0.96
    assert all(np.array_equal(a, b) for a, b in zip(before, convnet.get_weights(), strict=True))


def test_fine_tuning_that_does_harm_is_undone(convnet, digits):
    harmed = quick(convnet, digits, sparsity=0.3, finetune_steps=5, learning_rate=5.0)
    assert not harmed.report["recovery"]["kept"]
    assert same_weights(harmed.model, quick(convnet, digits, sparsity=0.3).model)


def test_labels_count_for_more_where_the_original_still_gets_them_wrong(convnet, digits):
    learned = convnet.predict(digits[0], verbose=0).argmax(-1)
    jobs = [job_for(convnet, (digits[0], y)) for y in (learned, np.minimum(learned, 8))]
    pruned = Compressed(jobs[0].net, hints=whole_hints(jobs[0].net))
    assert [distill_weight(job, pruned, 9, 0.01) for job in jobs] == [0.5, 0.15]
    rounded, runs = Compressed(jobs[1].net), [(9, 0.01), (2, 0.5), (2, 0.01)]
    assert [distill_weight(jobs[1], rounded, *run) for run in runs] == [0.5, 0.15, 0]
    assert distill_weight(jobs[0], rounded, 2, 0.01) == 0.5


def test_zero_sparsity_changes_nothing(convnet, digits):
    assert same_weights(quick(convnet, digits, sparsity=0, search="ddpg").model, convnet)


def test_the_refit_alone_keeps_far_more_than_magnitude_pruning(convnet, digits):
    naive = keras.models.clone_model(convnet)
    naive.set_weights(
        [
            w * (abs(w) > np.quantile(abs(w), 0.8)) if w.ndim > 1 else w
            for w in convnet.get_weights()
        ]
    )
    ours = quick(convnet, digits, sparsity=0.8).model
    errors = [np.mean(np.argmax(m(digits[0]), -1) != digits[1]) for m in (ours, naive)]
    assert errors[0] < errors[1] / 2


def test_two_of_four_holds_along_the_input_channels(convnet, digits):
    result = quick(convnet, digits, sparsity_pattern="2:4", finetune_steps=6)
    for name in ("inner", "outer", "digit"):
        kernel = result.model.get_layer(name).kernel.numpy()
        assert ((kernel.reshape(-1, 4, kernel.shape[-1]) != 0).sum(axis=1) == 2).all()
    assert "1 input channels" in result.report["stages"][0]["skipped"]["stem"]


def test_blocks_are_all_zero_or_all_kept(convnet, digits):
    result = quick(convnet, digits, sparsity_pattern="4x2", sparsity=0.6)
    blocks = result.model.get_layer("inner").kernel.numpy().reshape(-1, 4, 8, 2)
    assert set(np.unique((blocks == 0).sum(axis=(1, 3)))) == {0, 8}
    assert zero_share(result.model) >= 0.6


def test_skipped_layers_stay_as_they_are_and_the_rest_makes_up_for_them(convnet, digits):
    result = quick(convnet, digits, sparsity=0.25, skip_first_last=True, skip_layers="out*")
    for name in ("stem", "outer", "digit"):
        assert same_weights(result.model.get_layer(name), convnet.get_layer(name))
    assert zero_share(result.model) >= 0.25


def test_every_kind_of_kernel_is_pruned_in_nested_and_shared_layers(tmp_path):
    tokens = keras.Input((3,), dtype="int32", name="tokens")
    x = layers.Embedding(20, 8, name="embed")(tokens)
    x = layers.MultiHeadAttention(2, 4, name="attend")(x, x)
    shared = layers.Dense(8, name="shared")
    x = keras.Sequential([layers.SeparableConv1D(8, 2, name="conv")], name="inner")(
        shared(shared(x))
    )
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True), name="both")(x)
    x = layers.GRU(6, name="gru")(Mystery(name="mystery")(x))
    model = keras.Model(tokens, {"score": x})
    data = np.random.default_rng(0).integers(20, size=(120, 3))
    result = quick(
        model, data, sparsity=0.5, finetune_steps=3, output_dir=tmp_path, exports="keras,litert"
    )
    assert set(result.plan.stages[0].levels) == {
        "embed/embeddings",
        *(f"attend/{part}_dense" for part in ("query", "key", "value", "output")),
        "shared",
        "inner/conv/depthwise_kernel",
        "inner/conv/pointwise_kernel",
        *(
            f"{layer}/cell{kernel}"
            for layer in ("both/forward_layer", "both/backward_layer", "gru")
            for kernel in ("", "/recurrent_kernel")
        ),
    }
    matrices = [w.numpy() for w in result.model.weights if w.ndim > 1 and w.name != "bias"]
    assert 0.5 <= sum((x == 0).sum() for x in matrices) / sum(x.size for x in matrices) < 0.52
    assert "Mystery" in result.report["stages"][0]["skipped"]["mystery"]
    assert same_weights(result.model.get_layer("mystery"), model.get_layer("mystery"))
    assert result.report["files"]["litert"]["metric"] == pytest.approx(
        result.report["after"]["metric"], rel=1e-3
    )


def test_a_subclassed_regressor_is_pruned():
    x, model = noise(200, 6), Subclassed()
    result = quick(model, (x, model(x).numpy()), sparsity=0.5, finetune_steps=3)
    assert result.report["metric"] == {"name": "mean_squared_error", "higher_is_better": False}
    assert result.report["before"]["metric"] < 1e-10 < result.report["after"]["metric"]
    assert zero_share(result.model) >= 0.5


def test_a_model_without_kernels_is_refused():
    with pytest.raises(kerf.KerfError, match=r"no kernel.*Mystery"):
        quick(chain((4,), Mystery()), noise(50, 4))
