"""These are tiny KerasHub tasks with random weights, and vocabularies made on the spot."""

import keras
import keras_hub
import numpy as np

WORDS = "good bad fine awful the a film plot was is very not and so it this".split()  # noqa: SIM905
SIZES = {"num_layers": 1, "hidden_dim": 32, "intermediate_dim": 64}
hub = keras_hub.models


def texts(count, seed=0):
    rng = np.random.default_rng(seed)
    return np.array([" ".join(rng.choice(WORDS, rng.integers(4, 7))) for _ in range(count)])


def photos(count, size=20):
    return np.random.default_rng(0).integers(0, 256, (count, size, size, 3), np.uint8)


def _lively(model):
    """The usual initial weights are so small that no inner layer would move the outputs."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if len(weight.shape) > 1:
            weight.assign(rng.normal(0, 0.15, weight.shape))
    return model


def _word_pieces():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    backbone = hub.BertBackbone(len(vocabulary), num_heads=4, max_sequence_length=16, **SIZES)
    return backbone, keras_hub.tokenizers.BertTokenizer(vocabulary=vocabulary)


def bert():
    backbone, tokenizer = _word_pieces()
    preprocessor = hub.BertTextClassifierPreprocessor(tokenizer, sequence_length=16)
    return _lively(hub.BertTextClassifier(backbone, 2, preprocessor))


def embedder():
    backbone, tokenizer = _word_pieces()
    preprocessor = hub.BertTextEmbedderPreprocessor(tokenizer, sequence_length=16)
    return _lively(hub.BertTextEmbedder(backbone, preprocessor))


def _byte_pairs(kind, specials):
    tokens = [*specials, *"abcdefghijklmnopqrstuvwxyzĠĊ", "th", "Ġth", "is"]
    return kind({token: i for i, token in enumerate(tokens)}, ["t h", "Ġ th", "i s"])


def gpt2():
    tokenizer = _byte_pairs(keras_hub.tokenizers.GPT2Tokenizer, ["<|endoftext|>"])
    sizes = {"num_heads": 4, "max_sequence_length": 48, **SIZES}
    backbone = hub.GPT2Backbone(tokenizer.vocabulary_size(), **sizes)
    return _lively(hub.GPT2CausalLM(backbone, hub.GPT2CausalLMPreprocessor(tokenizer, 48)))


def llama(more=""):
    specials = ["<|end_of_text|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"]
    tokenizer = _byte_pairs(keras_hub.tokenizers.Llama3Tokenizer, [*specials, "<|eot_id|>", *more])
    heads = {"num_query_heads": 4, "num_key_value_heads": 2}
    backbone = hub.Llama3Backbone(tokenizer.vocabulary_size(), **heads, **SIZES)
    return _lively(hub.Llama3CausalLM(backbone, hub.Llama3CausalLMPreprocessor(tokenizer, 48)))


def vit():
    backbone = hub.ViTBackbone((16, 16, 3), (4, 4), 1, 4, 32, 64)
    converter = keras_hub.layers.ViTImageConverter(image_size=(16, 16), scale=1 / 128, offset=-1)
    preprocessor = hub.ViTImageClassifierPreprocessor(converter)
    return _lively(hub.ViTImageClassifier(backbone, 3, preprocessor))


def with_data(name):
    """Return a task and raw data for it. A classifier's labels are its own answers."""
    keras.utils.set_random_seed(0)
    model, x = globals()[name](), photos(160) if name == "vit" else texts(160)
    if name not in ("bert", "vit"):
        return model, x
    logits = np.asarray(model(model.preprocessor(x if name == "vit" else x.tolist())))
    head = model.output_dense.bias
    head.assign(head - np.median(logits, axis=0))
    return model, (x, (logits - np.median(logits, axis=0)).argmax(axis=1))
