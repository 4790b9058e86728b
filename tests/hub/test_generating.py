"""A tiny random model of each family is written for LiteRT-LM, and runs in the real engine."""

import io
import json

import keras
import keras_hub
import numpy as np
import pytest

import kerf
from kerf.core.errors import KerfError
from kerf.core.quantized import Integers, Quantized
from kerf.learners.quantization.grids import nearest_grid
from kerf.nets.kernels import find_kernels
from kerf.nets.opening.closing import closed
from kerf.recovery import block_fitting
from kerf.targets.litert_lm import LiteRTLM
from tests.helpers import QUICK, chain_for, job_for, randomised
from tests.hub import models

litert_lm = pytest.importorskip("litert_lm")
hub, tokenizers = keras_hub.models, keras_hub.tokenizers
SIZES = {"num_layers": 2, "hidden_dim": 64, "intermediate_dim": 128}
SIZES |= {"num_query_heads": 4, "num_key_value_heads": 2}
FOR_ENGINE = {"deploy": "litert-lm", "calibration_samples": 24}


def pieces(kind):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(models.texts(200).tolist()),
        model_writer=(file := io.BytesIO()),
        user_defined_symbols=[
            "<start_of_turn>",
            "<end_of_turn>",
            "<img>",
            "<start_of_image>",
            "<end_of_image>",
        ],
        **{"vocab_size": 44, "pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "minloglevel": 2},
        **{"bos_piece": "<bos>", "eos_piece": "<eos>"},
    )
    return kind(file.getvalue())


def task(family, tokenizer, **options):
    backbone = getattr(hub, f"{family}Backbone")(tokenizer.vocabulary_size(), **SIZES, **options)
    preprocessor = getattr(hub, f"{family}CausalLMPreprocessor")(tokenizer, sequence_length=48)
    return getattr(hub, f"{family}CausalLM")(backbone=backbone, preprocessor=preprocessor)


def build(family):
    keras.utils.set_random_seed(0)
    if family in ("llama", "gpt2"):
        return getattr(models, family)()
    sliding = {"use_sliding_window_attention": True, "sliding_window_size": 5}
    norms = {"use_post_ffw_norm": True, "use_post_attention_norm": True, "head_dim": 8}
    if family.startswith("qwen"):
        kind = tokenizers.Qwen3Tokenizer if family == "qwen3" else tokenizers.QwenTokenizer
        tokenizer = models._byte_pairs(kind, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
        model = task(family.title(), tokenizer, **{"head_dim": 8} if family == "qwen3" else {})
    elif family == "gemma":
        caps = {"attention_logit_soft_cap": 2.0, "final_logit_soft_cap": 3.0}
        model = task("Gemma", pieces(tokenizers.GemmaTokenizer), **sliding, **norms, **caps)
    else:
        model = task(
            "Gemma3", pieces(tokenizers.Gemma3Tokenizer), image_size=16, **sliding, **norms
        )
    return models._lively(randomised(model))


def logits(net, inputs):
    return net.predict(inputs)[0]


@pytest.mark.parametrize("family", ["llama", "qwen", "qwen3", "gemma", "gemma3", "gpt2"])
def test_the_float_file_of_each_family_generates_what_keras_does(family, tmp_path):
    model, exporter = build(family), LiteRTLM().exporter
    learner = chain_for(model, models.texts(40), **FOR_ENGINE).first
    job, net = learner.job, learner.source.net
    inputs = job.data.train.take(slice(3)).inputs
    given = dict(zip((port.name for port in net.inputs), inputs, strict=True))
    real, wanted = given["padding_mask"].astype(bool), np.asarray(model(given))
    assert net.digest() != job.net.digest()
    exporter.write(net, path := tmp_path / "model.litertlm", Quantized())
    loaded = exporter.load(net, path)
    for got in (loaded(inputs)[0], np.asarray(closed(net)(given))):
        np.testing.assert_allclose(got[real], wanted[real], atol=2e-3)
    found = exporter.examine(job, net, path, loaded)["generation"]
    assert found["scored_tokens"] > 6 and found["decode_tokens_a_second"] > 0
    assert found["perplexity"] == pytest.approx(found["perplexity_of_graph"], rel=1e-3)
    if family == "gpt2":  # Special tokens, which random models say too, are lost from a text.
        assert all(x["before"] == x["after"] for x in found["answers"]), found["answers"]


def test_each_width_holds_its_integers_and_a_second_row_keeps_the_inputs(tmp_path):
    job, exporter = job_for(build("qwen"), models.texts(40), **FOR_ENGINE), LiteRTLM().exporter
    net, forms, rng = job.net.copy(), {}, np.random.default_rng(0)
    for number, kernel in enumerate(find_kernels(net)[0]):
        bits, (_, inputs, outputs) = (6, 8, 4)[number % 3], kernel.layout.shape
        values = rng.integers(
            -(2 ** (bits - 1)) + (bits == 8), 2 ** (bits - 1), (1, inputs, outputs)
        )
        scales = np.float32(0.3 / 2**bits * rng.uniform(0.5, 1, (1, 1, outputs)))
        axes = kernel.layout.inputs
        spread = kernel.from_matrix(np.broadcast_to(scales, values.shape))
        forms[kernel.path] = Integers(
            kernel.from_matrix(values).astype("i1"), spread.max(axes, keepdims=True)
        )
        kernel.variable.assign(forms[kernel.path].floats())
    inputs, errors = job.data.train.take(slice(1)).inputs, []
    for unrounded in (frozenset(), frozenset(forms)):
        quantized = Quantized(forms, unrounded=unrounded)
        notes = exporter.write(net, path := tmp_path / "model.litertlm", quantized)
        got, wanted = exporter.load(net, path)(inputs)[0], logits(net, inputs)
        errors.append(np.abs(got - wanted).mean() / wanted.std())
    assert set(notes.figures["kernel_types"]) == {"int4", "int6", "int8"}
    assert 20 * errors[1] < errors[0] < 0.03


def test_a_rotation_spreads_large_weights_and_leaves_a_pruned_kernel_its_zeros():
    model, errors = build("qwen"), []
    for weight in (each for each in model.weights if each.name == "kernel"):
        weight.assign(np.random.default_rng(0).standard_t(2, weight.shape) / 50)
    weight.assign(weight * (np.arange(weight.shape[1]) % 2))
    learner = chain_for(model, models.texts(40), **FOR_ENGINE, weight_bits=6).first
    for job in (learner.job, learner.source):
        matrices = [kernel.matrix() for kernel in job.kernels[1:-1]]
        errors.append(
            np.mean([np.var(nearest_grid(x, 6).matrix() - x) / x.var() for x in matrices])
        )
    assert errors[1] < 0.5 * errors[0] and not learner.source.kernels[-1].matrix()[..., ::2].any()
    assert list(learner.nonzero) == [learner.kernels[-1].path]


@pytest.mark.parametrize(
    "flags", [{"learner": "channel-pruned", "keep_flops": 0.6}, {"weight_bits": 4}]
)
def test_a_language_models_blocks_are_fitted_within_their_constraints(flags, monkeypatch):
    monkeypatch.setattr(block_fitting, "_HIGH", 0)
    run = chain_for(build("qwen"), models.texts(200), **FOR_ENGINE, **flags, block_steps=80)
    plain = run.first.apply(run.plan(run.first)[0])
    start = run.first.start_of_training(plain)
    fitted, blocks = block_fitting.fit_blocks(run.first.source, start, 80, run.execution)
    assert len(blocks) == 2 and all(x["end"].endswith("feedforward_add") for x in blocks)
    assert blocks[-1]["after"] < blocks[-1]["before"]
    old, new = (x.quantized(run.job).weights for x in (plain, fitted))
    assert all(np.array_equal(old[path].values, new[path].values) for path in old)
    table = run.job.kernels[0].path
    np.testing.assert_allclose(fitted.net.weights[table], plain.net.weights[table], rtol=1e-6)
    assert block_fitting.pays(run.job, plain) == (not old)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gemma", {"average_bits": 5, "search": "ddpg", "rollouts": 12}),
        ("llama", {"learner": "channel-pruned,uniform-quant", "keep_flops": 0.6}),
        ("qwen", {"learner": "auto", "max_bytes": 150_000, "effort": 0.1}),
    ],
)
def test_a_learner_reaches_the_engine(family, flags, tmp_path):
    model = build(family)
    if family == "gemma":
        model.backbone.enable_lora(2)
        for weight in (each for each in model.weights if "lora" in each.name):
            weight.assign(np.full(weight.shape, 0.05))
    (template := tmp_path / "chat.jinja").write_text("the {{ messages[0]['content'] + ' is' }}")
    given = {**QUICK, **FOR_ENGINE, **flags, "chat_template": template}
    result = kerf.compress(model, models.texts(80), **given, output_dir=tmp_path / "run")
    file, path = result.report["files"]["litert-lm"], tmp_path / "run/model.litertlm"
    assert file["bytes"] == path.stat().st_size <= flags.get("max_bytes", np.inf)
    assert file["metric"] == pytest.approx(result.report["before"]["metric"], rel=0.25)
    assert "in its engine" in result.summary().lower()
    assert "Why is the sky" in (tmp_path / "run/report.html").read_text()
    assert json.loads((tmp_path / "run/report.json").read_text())["shipped"] == "litert-lm"
    with litert_lm.Engine(str(path), cache_dir=":nocache") as engine:
        assert engine.create_conversation().render_message_to_string("film") == "the film is"
        assert [model.preprocessor.tokenizer.end_token_id] in engine.eos_token_ids
    if family == "gemma":
        assert "int4 groups" in file["kernel_types"] and type(result.model) is type(model)
    if family == "llama":
        assert result.report["after"]["flops"] <= 0.6 * result.report["before"]["flops"]


def test_another_kind_of_model_is_refused_by_name_before_its_data_is_read():
    sizes = SIZES | {"vocabulary_size": 20}
    for model, name in (
        (hub.MistralCausalLM(hub.MistralBackbone(**sizes), None), "is Mistral,"),
        (models.bert(), "is a BertTextClassifier,"),
    ):
        with pytest.raises(KerfError, match=name):
            kerf.compress(model, "no such file.txt", deploy="litert-lm")


def test_a_preset_lends_its_tokenizer_its_stop_tokens_and_its_template(tmp_path):
    model = build("qwen")
    turns = "{% for m in messages %}{{ m['role'] + ' ' + m['content'] + eos_token }}{% endfor %}"
    texts = {
        "config": {"model_type": "qwen2", "max_position_embeddings": 99, "eos_token_id": [7, 8]},
        "tokenizer_config": {"chat_template": "{{ bos_token }}" + turns, "eos_token": "<|im_end|>"},
    }
    for name, content in texts.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    net = job_for(model, models.texts(20), **FOR_ENGINE, chat_template=tmp_path).net
    LiteRTLM().exporter.write(net, path := tmp_path / "model.litertlm", Quantized())
    with litert_lm.Engine(str(path), cache_dir=":nocache") as engine:
        assert engine.create_conversation().render_message_to_string("hi") == "user hi<|im_end|>"
        assert sorted(engine.eos_token_ids) == [[0], [2], [7], [8]]
        assert engine.tokenize("this film") == list(model.preprocessor.tokenizer("this film"))
