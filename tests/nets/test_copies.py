import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import kerf
from kerf.nets.kernels import find_kernels, uncompressed_matrices
from kerf.utils.console import Console
from tests.data_sources.reading import warnings_of
from tests.helpers import Mystery, chain, job_for, noise, quick, randomised
from tests.nets.test_kernels import net_of

RNG = np.random.default_rng(0)
WORDS = RNG.choice(["thé", "a b", "b c d", "e"], (40, 1))
CODES = RNG.choice([3, 40, 500], (40, 1))
TOKENS = RNG.integers(9, size=(40, 5))
# Keras 3.12 can't load its own file of a TF-IDF layer.
TF_IDF = "count" if keras.__version__.startswith("3.12.") else "tf_idf"


def adapted(layer, values):
    layer.adapt(values)
    return layer


def from_file(tmp_path):
    (tmp_path / "words.txt").write_text("a b\nb c d\n")
    return layers.StringLookup(vocabulary=str(tmp_path / "words.txt"), output_mode="one_hot")


def exported(model, x, tmp_path):
    """The models in model.keras and model.kerf, which must need no other file."""
    quick(model, x, learner="full-prec", exports="keras,packed", output_dir=tmp_path / "run")
    (tmp_path / "words.txt").unlink(missing_ok=True)
    objects = {"Tied": Tied}
    yield keras.saving.load_model(tmp_path / "run/model.keras", objects)
    yield kerf.load(tmp_path / "run", custom_objects=objects)


def test_every_preprocessing_layer_survives_the_copy_and_the_files(tmp_path):
    x = {"word": WORDS, "code": CODES, "size": noise(40, 1)}
    word, code, size = (
        keras.Input((1,), dtype=dtype, name=name)
        for name, dtype in zip(x, ("string", "int64", "float32"), strict=True)
    )
    tokens = adapted(layers.TextVectorization(output_sequence_length=3), WORDS)(word)
    # Keras 3.12 gives the wrong shape to Discretization's own one-hot output.
    bins = adapted(layers.Discretization(num_bins=3), x["size"])(size)
    parts = [
        layers.Flatten()(layers.Embedding(12, 2)(tokens)),
        adapted(layers.TextVectorization(12, output_mode=TF_IDF), WORDS)(word),
        adapted(layers.StringLookup(output_mode="one_hot"), WORDS[:, 0].astype("<U5"))(word),
        from_file(tmp_path)(word),
        layers.CategoryEncoding(5, "one_hot")(layers.Hashing(5)(word)),
        adapted(layers.IntegerLookup(output_mode="multi_hot"), CODES)(code),
        layers.CategoryEncoding(3, "one_hot")(bins),
        adapted(layers.Normalization(), 3 * x["size"] + 1)(size),
    ]
    flat = layers.Concatenate()([layers.Flatten()(part) for part in parts])
    model = keras.Model({"word": word, "code": code, "size": size}, layers.Dense(2)(flat))
    tensors = {name: tf.constant(values) for name, values in x.items()}
    for loaded in exported(model, {"x_train": x}, tmp_path):
        np.testing.assert_allclose(loaded(tensors), model(tensors), atol=1e-5)


def test_a_feature_space_survives_the_copy_and_the_files(tmp_path):
    x = {"word": WORDS[:, 0].astype("<U3"), "code": CODES[:, 0], "size": noise(40)}
    kinds = {
        "word": "string_categorical",
        "code": "integer_categorical",
        "size": "float_normalized",
    }
    space = keras.utils.FeatureSpace(kinds, crosses=[("word", "code")], crossing_dim=4)
    space.adapt(tf.data.Dataset.from_tensor_slices(x).batch(40))
    model = keras.Model(space.get_inputs(), layers.Dense(2)(space.get_encoded_features()))
    tensors = {name: tf.constant(values[:, None]) for name, values in x.items()}
    for loaded in exported(model, {"x_train": x}, tmp_path):
        np.testing.assert_allclose(loaded(tensors), model(tensors), atol=1e-5)


class Reader(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.lookup, self.dense = layers.StringLookup(output_mode="multi_hot"), layers.Dense(2)

    def call(self, x):
        return self.dense(self.lookup(x))


def test_a_subclassed_model_takes_text():
    model = Reader()
    model.lookup.adapt(WORDS)
    wanted = model(tf.constant(WORDS))
    np.testing.assert_allclose(job_for(model, WORDS).net.copy()([WORDS])[0], wanted, atol=1e-6)


def test_a_vocabulary_that_knows_none_of_the_data_gets_a_warning():
    lookup = layers.StringLookup(vocabulary=[" yes", " no"], output_mode="multi_hot")
    model = chain((1,), lookup, layers.Dense(2), dtype="string")
    assert "knows none of the values" in warnings_of(model, WORDS)[0]


@pytest.mark.parametrize("tea", ["the\u0301", "Thé", " thé", "thé", "coffee"])
def test_a_value_that_the_vocabulary_spells_otherwise_gets_a_warning(tea, monkeypatch):
    lines = []
    monkeypatch.setattr(Console, "say", lambda _, text: lines.append(text))
    lookup = layers.StringLookup(vocabulary=["e", tea], output_mode="multi_hot")
    warnings = warnings_of(chain((1,), lookup, layers.Dense(2), dtype="string"), WORDS)
    differs = tea not in ("thé", "coffee")
    assert ["doesn't know some" in x and "xe9" not in x for x in warnings] == [True] * differs
    said = f"The data has 'th\\xe9', and the vocabulary {tea!a}"
    assert [said in each for each in lines] == [True] * differs


def test_lora_is_merged_into_plain_kernels():
    tokens = keras.Input((5,), dtype="int32")
    attention = layers.MultiHeadAttention(2, 2)
    x = layers.Conv1D(4, 2, lora_rank=2)(layers.Embedding(9, 4, lora_rank=2)(tokens))
    x = layers.TimeDistributed(layers.Dense(4, lora_rank=1, lora_alpha=3))(attention(x, x))
    attention.query_dense.enable_lora(2)
    model = keras.Model(tokens, x)
    for weight in model.weights:
        weight.assign(noise(*weight.shape) / 2)
    net = net_of(model, TOKENS)
    np.testing.assert_allclose(net([TOKENS])[0], model(TOKENS), atol=1e-4)
    assert [path for path in net.weights if "lora" in path] == []
    assert [kernel.variable.trainable for kernel in find_kernels(net)[0]] == [True] * 7


class Tied(layers.Layer):
    def __init__(self, embedding, **options):
        super().__init__(**options)
        self.embedding = embedding

    def call(self, x):
        return x @ keras.ops.transpose(self.embedding.embeddings)

    def get_config(self):
        return {**super().get_config(), "embedding": keras.layers.serialize(self.embedding)}

    @classmethod
    def from_config(cls, config):
        return cls(**{**config, "embedding": keras.layers.deserialize(config["embedding"])})


def test_a_tied_embedding_stays_one_kernel(tmp_path):
    embedding = layers.Embedding(9, 4)
    model = chain((5,), embedding, layers.Dense(4), Tied(embedding), dtype="int32")
    assert [kernel.size for kernel in job_for(model, TOKENS).kernels] == [36, 16]
    for loaded in exported(model, TOKENS, tmp_path):
        assert loaded.count_params() == 36 + 20
        np.testing.assert_allclose(loaded(TOKENS), model(TOKENS), atol=1e-6)


def test_an_embedding_that_is_used_both_ways_is_compressed(tmp_path):
    tokens, embedding = keras.Input((5,), dtype="int32"), layers.ReversibleEmbedding(9, 4)
    model = keras.Model(tokens, embedding(layers.Dense(4)(embedding(tokens)), reverse=True))
    result = quick(model, TOKENS, sparsity=0.5, exports="packed", output_dir=tmp_path)
    for each in (result.model, kerf.load(tmp_path)):
        assert [(w == 0).sum() for w in each.get_weights() if w.ndim == 2] == [18, 8]


class Gated(layers.Dense):
    def call(self, x):
        return super().call(x) * 2


class Extended(layers.Dense):
    def build(self, shape):
        self.spare = self.add_weight((2, 2))
        super().build(shape)


def test_every_matrix_is_a_kernel_or_is_listed():
    stack = [
        layers.ReversibleEmbedding(9, 4, tie_weights=False, name="both_ways"),
        Mystery(name="own"),
        Gated(4, name="gated"),
        Extended(4, name="extended"),
        layers.PReLU(name="slopes"),
        layers.GRU(3, name="gru"),
    ]
    net = net_of(randomised(chain((5,), *stack, dtype="int32")), TOKENS)
    kernels, skipped = find_kernels(net)
    assert set(skipped) == {"own", "gated", "extended/spare", "slopes"}
    assert [(k.kind, k.size) for k in kernels[:2]] == [("embedding", 36), ("dense", 36)]
    seen = [*(kernel.variable for kernel in kernels), *uncompressed_matrices(net)]
    matrices = (w for w in net.model.weights if w.ndim > 1 and w.name != "bias")
    assert sorted(map(id, seen)) == sorted(map(id, matrices))


class Sampling(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, mean):
        return mean + keras.random.normal(keras.ops.shape(mean), seed=self.seeds)


def test_a_layer_that_samples_at_inference_is_named():
    encoder = chain((4,), layers.Dense(2), Sampling(name="z"))
    with pytest.raises(kerf.KerfError, match=r"/z' \(Sampling\) is random.*only when training"):
        job_for(chain((4,), encoder, layers.Dense(4)), noise(20, 4))


def test_a_wrapper_that_channel_pruning_cannot_open_is_named():
    stack = [layers.TimeDistributed(layers.Dense(8), name="steps"), layers.Flatten()]
    with pytest.raises(kerf.KerfError, match=r"steps: .*TimeDistributed; a Dense layer needs no"):
        quick(chain((3, 4), *stack, layers.Dense(2)), noise(20, 3, 4), learner="channel-pruned")
