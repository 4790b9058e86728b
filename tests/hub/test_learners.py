from functools import cache

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from kerf.nets.kernels import find_kernels
from tests.helpers import job_for, quick
from tests.hub import models

FEW = {"calibration_samples": 3, "score_samples": 2}
MODELS = ["bert", "gpt2", "llama", "vit"]
BUDGETS = {
    "weight-sparse": {"sparsity": 0.5},
    "channel-pruned": {"keep_flops": 0.6},
    "low-rank": {"keep_params": 0.85},
    "uniform-quant": {"weight_bits": 4},
    "mixed-quant": {"average_bits": 4},
    "non-uniform-quant": {"weight_bits": 4},
    "auto": {"max_bytes": 12_000, "deploy": "packed"},
    "full-prec": {"finetune_steps": 2, "batch_size": 4},
}
with_data = cache(models.with_data)


def matrices(model):
    return [w.numpy() for w in model.weights if "kernel" in w.name or "embeddings" in w.name]


def part(data, rows):
    return tuple(side[rows] for side in data) if isinstance(data, tuple) else data[rows]


def metric(model, preprocessor, data):
    """This is the accuracy or the perplexity, by Keras alone."""
    if isinstance(data, tuple):
        x, y = data
        logits = model(preprocessor(x if x.dtype == np.uint8 else x.tolist()))
        return np.mean(np.argmax(logits, -1) == y)
    tokens, labels, mask = preprocessor(data.tolist())
    losses = keras.losses.sparse_categorical_crossentropy(labels, model(tokens), from_logits=True)
    return np.exp(np.asarray(losses)[np.asarray(mask)].mean())


_FOR_ALL = ("channel-pruned", "low-rank")
"""These change a model's structure. Each other learner gets two of the models."""
PAIRS = [
    (name, learner)
    for row, learner in enumerate(BUDGETS)
    for column, name in enumerate(MODELS)
    if learner in _FOR_ALL or (row + column) % 2
]


@pytest.mark.parametrize(("name", "learner"), PAIRS)
def test_every_learner_meets_its_budget(name, learner):
    model, data = with_data(name)
    splits = {"train": part(data, slice(16, 80)), "test": part(data, slice(16))}
    result = quick(model, splits, learner=learner, **FEW, **BUDGETS[learner])
    before, after, left = result.report["before"], result.report["after"], matrices(result.model)
    assert not result.report["unmet"] and not result.report["uncompressed"]
    if learner == "weight-sparse":
        zeros = sum((x == 0).sum() for x in left) / sum(x.size for x in left)
        assert zeros == pytest.approx(0.5, abs=0.01)
    elif learner == "channel-pruned":
        assert 0.4 < after["flops"] / before["flops"] <= 0.6
    elif learner == "low-rank":
        assert after["parameters"] <= 0.85 * before["parameters"]
    elif learner == "full-prec":
        assert result.report["recovery"]["steps"] == 2
    elif learner != "auto":
        assert result.report["stages"][-1]["average_bits"] <= 4
    restructured = after["parameters"] < before["parameters"]
    assert (type(result.model) is type(model)) != restructured
    if restructured:
        assert all(type(x).__module__.startswith("keras.") for x in result.model.layers)
    wanted = metric(result.model, model.preprocessor, splits["test"])
    assert after["metric"] == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_every_matrix_is_a_kernel_and_attention_is_counted(name):
    model, data = with_data(name)
    job = job_for(model, data)
    kernels, skipped = find_kernels(job.net)
    found = sum(kernel.size for kernel in kernels)
    tokens = [w for w in model.weights if w.name == "class_token"]
    assert not skipped and found == sum(x.size for x in [*matrices(model), *map(np.array, tokens)])
    length = 17 if name == "vit" else job.data.train.lengths.typical
    assert sum(job.profile.attention_flops.values()) == 4 * length**2 * 32


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_quantized_language_model_generates_and_its_files_take_any_length(name, tmp_path):
    model, text = with_data(name)
    groups = {"weight_bits": 4, "granularity": "bucket", "bucket_size": 32}
    files = {"output_dir": tmp_path / "run", "exports": "keras,litert"}
    report = quick(model, text, learner="uniform-quant", **FEW, **groups, **files).report
    file = report["files"]["litert"]
    assert set(file["kernel_types"]) == {"int4", "int4 groups"} and file["activation_bits"] == 8
    assert file["metric"] == pytest.approx(report["after"]["metric"], rel=0.01)
    loaded = keras.saving.load_model(tmp_path / "run/model.keras")
    loaded.run_eagerly = True
    assert type(loaded) is type(model) and loaded.generate("the", 6).startswith("the")
    runner = Interpreter(str(tmp_path / "run/model.tflite")).get_signature_runner()
    for length in (1, 9):
        ones = np.ones((2, length), np.int32)
        (logits,) = runner(token_ids=ones, padding_mask=ones).values()
        wanted = loaded({"token_ids": ones, "padding_mask": ones})
        np.testing.assert_allclose(logits, wanted, atol=0.15)
