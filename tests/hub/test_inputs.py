import json
import re
import subprocess
import sys

import keras
import keras_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

import kerf
from kerf.nets.hub import presets
from kerf.refit.calibration import Calibration
from kerf.stages.inputs import without_padding
from tests.helpers import chain_for, job_for, quick
from tests.hub import models
from tests.kerf.test_inspect import inspected

_WITHOUT_KERF = """
import sys, keras, numpy as np
model = keras.saving.load_model(sys.argv[1] + "/model.keras")
assert "keras_hub" not in sys.modules and "kerf" not in sys.modules
preprocessor = keras.saving.load_model(sys.argv[1] + "/preprocessor.keras")
print(np.asarray(model(preprocessor(["a good film", "it was not so bad"]))).tolist())
"""


def test_a_preset_folder_and_a_table_give_files_that_need_no_kerf(tmp_path):
    model, (x, y) = models.with_data("bert")
    model.save_to_preset(str(tmp_path / "preset"))
    for split, rows in {"train": slice(100), "test": slice(100, None)}.items():
        lines = ["sentence\tlabel", *(f"{a}\t{b}" for a, b in zip(x[rows], y[rows], strict=True))]
        (tmp_path / f"{split}.tsv").write_text("\n".join(lines))
    given = {"learner": "channel-pruned", "label_column": "label", "calibration_samples": 4}
    given |= {"exports": "keras,litert"}
    result = quick(tmp_path / "preset", tmp_path, output_dir=tmp_path / "run", **given)
    assert result.report["before"]["metric"] == 1 and result.report["samples"]["test"] == 60
    for file in result.report["files"].values():
        assert file["metric"] == result.report["after"]["metric"]
    command = [sys.executable, "-c", _WITHOUT_KERF, str(tmp_path / "run")]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    wanted = result.model(model.preprocessor(["a good film", "it was not so bad"]))
    np.testing.assert_allclose(json.loads(printed.stdout.splitlines()[-1]), wanted, atol=1e-5)


def test_perplexity_is_that_of_the_real_tokens():
    model, text = models.with_data("gpt2")
    job = job_for(model, {"train": text[:100], "test": text[100:]})
    tokens, labels, mask = model.preprocessor(text[100:].tolist())
    losses = keras.losses.sparse_categorical_crossentropy(labels, model(tokens), from_logits=True)
    assert job.task.metric.name == "perplexity"
    assert job.evaluate(job.net.predict, job.data.test) == pytest.approx(
        np.exp(np.asarray(losses)[np.asarray(mask)].mean()), rel=1e-4
    )


def test_a_saved_embedder_and_a_text_file_are_judged_by_the_cosine(tmp_path):
    model, text = models.with_data("embedder")
    model.save(tmp_path / "model.keras")
    (tmp_path / "text.txt").write_text("\r\n\r\n".join(text), "utf-8-sig", newline="")
    result = quick(tmp_path / "model.keras", tmp_path / "text.txt", calibration_samples=8)
    assert result.report["metric"]["name"] == "cosine"
    assert sum(result.report["samples"].values()) == len(text)
    ours, theirs = (each(model.preprocessor(text.tolist())) for each in (result.model, model))
    cosine = np.sum(np.asarray(ours) * theirs, axis=1).mean()
    assert cosine < 0.99 and result.report["after"]["metric"] == pytest.approx(cosine, abs=0.05)


def test_padding_counts_in_no_statistic():
    model, (text, y) = models.with_data("bert")
    tokens = keras.tree.map_structure(np.asarray, model.preprocessor(text.tolist()))
    chain = chain_for(model, (text, y), calibration_samples=24)
    padded = without_padding(job_for(model, (tokens, y), calibration_samples=24))
    path = next(k.path for k in padded.kernels if "layer_0/feedforward_output" in k.path)
    layer = padded.net.layers[path.replace("output_dense/kernel", "intermediate_dense")]
    inner = keras.Model(padded.net.model.input, layer.output)
    for job in (chain.job, padded):
        rows = {name: x[job.calibration_samples.rows] for name, x in tokens.items()}
        real = keras.activations.gelu(inner(rows), approximate=True)[rows["padding_mask"]]
        mean = Calibration(job, chain.execution)[path].mean[0]
        np.testing.assert_allclose(mean, np.mean(real, axis=0), atol=1e-4)


def test_a_classifiers_head_is_loaded_from_its_safetensors(tmp_path):
    model, kernel = models.bert(), np.arange(64, dtype=np.float32).reshape(2, 32)
    head = {"classifier.weight": kernel, "classifier.bias": np.ones(2, np.float32)}
    save_file(head, tmp_path / "model.safetensors")
    presets._load_head(model, presets._Preset(str(tmp_path)))
    np.testing.assert_array_equal(model.output_dense.kernel, kernel.T)
    save_file({"other": kernel}, tmp_path / "model.safetensors")
    with pytest.raises(kerf.KerfError, match="can't find the classifier's head"):
        presets._load_head(model, presets._Preset(str(tmp_path)))


def test_a_random_head_gets_a_warning(capsys):
    model, (x, y) = models.with_data("bert")
    model.output_dense.bias.assign([9, 0])
    job_for(model, (x, y))
    assert "leaves many heads random" in capsys.readouterr().err


def test_a_backbone_preset_gets_its_familys_preprocessor(tmp_path):
    model = models.bert()
    model.backbone.save_to_preset(str(tmp_path))
    model.preprocessor.tokenizer.save_to_preset(str(tmp_path))
    result = quick(tmp_path, models.texts(60), calibration_samples=4, sparsity=0.1)
    assert type(result.model) is keras_hub.models.BertBackbone
    assert 0 < result.report["after"]["metric"] < 0.5


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("metadata.json", {"parameter_count": 10**12}, r"4000\.0 GB of weights.*this machine has"),
        ("task.json", {"extra": {"class_name": "Lambda"}}, "--allow_code"),
        ("config.json", {"registered_name": "keras_hub>Unknown"}, "can't load the preset"),
    ],
)
def test_a_preset_that_cannot_be_run_is_refused(tmp_path, file, change, message):
    models.vit().save_to_preset(str(tmp_path))
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(kerf.KerfError, match=message):
        quick(tmp_path, models.photos(20))


def test_inspect_accounts_for_all_bytes_and_flops(tmp_path):
    model, text = models.with_data("embedder")
    model.save_to_preset(str(tmp_path / "preset"))
    (tmp_path / "text.txt").write_text("\n".join(text))
    given = [f"--model={tmp_path}/preset", f"--dataset={tmp_path}/text.txt"]
    table = inspected(*given).partition("In all:")[0]
    shares = np.array(re.findall(r"([\d.]+)% +([\d.]+)%", table), float)
    assert "attention scores" in table and "position_embedding" in table
    np.testing.assert_allclose(shares.sum(axis=0), 100, atol=0.5)
