import keras
import numpy as np
import pytest
from keras import layers

import kerf
from kerf.learners.low_rank import factors
from kerf.refit.statistics import Statistics
from tests.helpers import chain, noise, quick, randomised, same_weights


def factor(model, data, **settings):
    return quick(model, data, learner="low-rank", **settings)


@pytest.mark.parametrize("rank", [1, 3, 6])
def test_the_factors_are_the_best_approximation_of_the_outputs(rank):
    x, weights = noise(400, 10) @ noise(10, 10, seed=1), noise(10, 7, seed=2)
    importance = np.linspace(0.2, 3, 7, dtype=np.float32)
    statistics = Statistics([(x.T @ x / 400)[None]], np.zeros((1, 10)), importance[None])
    first, second = factors(weights[None], statistics)
    missed = x @ (first[:, :rank] @ second[:rank] - weights) * np.sqrt(importance)
    # By Eckart and Young, no outputs of this rank come closer than the singular values left out.
    values = np.linalg.svd(x @ weights * np.sqrt(importance), compute_uv=False)
    assert np.square(missed).sum() == pytest.approx(np.square(values[rank:]).sum(), rel=1e-2)


def test_fitting_the_outputs_beats_a_plain_svd_of_the_weights():
    model, x = chain((40,), layers.Dense(40, name="only")), noise(500, 5) @ noise(5, 40, seed=1)
    result = factor(model, x, keep_params=0.3)
    rank = result.plan.stages[0].levels["only"]
    u, s, v = np.linalg.svd(model.layers[0].kernel.numpy())
    plain = np.square(x @ (u[:, :rank] * s[:rank]) @ v[:rank] - model(x)).mean()
    assert rank == 5 and np.square(result.model(x) - model(x)).mean() < 0.01 * plain


def test_each_kind_is_factored_into_stock_layers_within_the_budget(tmp_path):
    tokens = keras.Input((6,), dtype="int32", name="tokens")
    x = layers.Embedding(50, 24, name="embed")(tokens)
    x = layers.Conv1D(24, 1, strides=2, activation="relu", name="point")(x)
    x = layers.Conv1D(24, 2, name="wide")(x)
    x = layers.MultiHeadAttention(1, 2, name="attend")(x, x)
    shared = layers.Dense(24, "tanh", name="shared")
    x = keras.Sequential([layers.Dense(24, name="dense")], name="inner")(shared(shared(x)))
    model = randomised(keras.Model(tokens, x))
    data = np.random.default_rng(0).integers(50, size=(200, 6))
    result = factor(
        model, data, keep_params=0.6, finetune_steps=5, output_dir=tmp_path, exports="keras,litert"
    )
    (stage,), loaded = result.report["stages"], keras.saving.load_model(tmp_path / "model.keras")
    ranks = result.plan.stages[0].levels
    assert set(ranks) == {"embed/embeddings", "point", "shared", "inner/dense"}
    assert "only dense" in stage["skipped"]["wide"]
    assert "part of another layer" in stage["skipped"]["attend/query_dense"]
    assert loaded.get_layer("embed_factor").embeddings.shape == (50, ranks["embed/embeddings"])
    assert loaded.get_layer("point").kernel.shape == (1, ranks["point"], 24)
    assert loaded.output_shape == model.output_shape
    share = loaded.count_params() / model.count_params()
    assert 0.57 < share == stage["budgets"]["keep_params"]["reached"] <= 0.6
    assert result.report["files"]["litert"]["metric"] == pytest.approx(
        result.report["after"]["metric"], rel=1e-3
    )


def test_an_embedding_is_fitted_to_the_tokens_that_occur_and_keeps_its_mask():
    table = layers.Embedding(200, 32, mask_zero=True, name="embed")
    model = chain((5,), table, layers.GlobalAveragePooling1D(), dtype="int32")
    data = np.random.default_rng(0).integers(6, size=(300, 5))
    data[:, 0] = 1
    assert factor(model, data, keep_params=0.3).report["after"]["metric"] < 0.02


def test_the_agent_searches_it_and_a_chain_goes_on_from_it(digits, tmp_path):
    given = {"learner": "low-rank,uniform-quant", "finetune_steps": 20}
    model = chain((8, 8, 1), layers.Flatten(), *(layers.Dense(n, "relu") for n in (48, 32)))
    given |= {"keep_params": 0.5, "search": "ddpg", "rollouts": 8}
    result = quick(model, digits[0], output_dir=tmp_path, exports="packed", **given)
    assert "ddpg" in {trial["source"] for trial in result.report["stages"][0]["trials"]}
    assert any(name.endswith("_factor") for name in result.plan.stages[1].levels)
    assert kerf.load(tmp_path).count_params() <= 0.5 * model.count_params()
    assert same_weights(
        quick(model, digits[0], plan=tmp_path, finetune_steps=20).model, result.model
    )


def test_after_channel_pruning_the_budget_is_still_a_share_of_the_original():
    model = chain((32,), layers.Dense(64, "relu"), layers.Dense(64, "relu"), layers.Dense(4))
    given = {"learner": "channel-pruned,low-rank", "keep_flops": 0.7, "keep_params": 0.4}
    assert 0.37 < quick(model, noise(300, 32), **given).model.count_params() / 6532 <= 0.4


def test_a_budget_of_one_changes_nothing(convnet, digits):
    assert same_weights(factor(convnet, digits, keep_params=1).model, convnet)


def test_what_it_cannot_do_is_refused_with_the_reason(convnet, digits):
    # At rank 1, the last kernel's 2,560 weights become 266, of 7,418 in all.
    with pytest.raises(kerf.KerfError, match=r"least that is possible is 0\.691"):
        factor(convnet, digits, keep_params=0.5)
