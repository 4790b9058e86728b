"""Clients call the compressed SavedModel as they called the original."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from kerf.core.errors import KerfError
from tests.helpers import noise, quick

FEATURES = {
    "age": tf.io.FixedLenFeature((), tf.int64),
    "hours": tf.io.FixedLenFeature((1,), tf.float32),
    "job": tf.io.FixedLenFeature((1,), tf.string),
}
DATA = {
    "age": np.arange(64.0)[:, None] % 7,
    "hours": noise(64, 1),
    "job": np.array([["cook"], ["smith"], ["clerk"], ["cook"]] * 16),
}


def table_model(library):
    age, hours = (library.Input((1,), name=name) for name in ("age", "hours"))
    job = library.Input((1,), dtype="string", name="job")
    codes = library.layers.StringLookup(vocabulary=["cook", "smith"], output_mode="one_hot")(job)
    x = library.layers.Concatenate()([age, hours, codes])
    x = library.layers.Dense(64, activation="relu", name="hidden")(x)
    scores = library.layers.Dense(3, activation="softmax", name="scores")(x)
    return library.Model({"age": age, "hours": hours, "job": job}, scores, name="census")


def from_examples(model, names):
    def serve(examples):
        scores = model(tf.io.parse_example(examples, FEATURES))
        return {"probabilities": scores, "label": names.lookup(tf.argmax(scores, -1))}

    return tf.function(serve, input_signature=[tf.TensorSpec((None,), tf.string, "examples")])


def name_table():
    keys = tf.range(3, dtype=tf.int64)
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, [*"abc"]), "?")


def examples():
    found = []
    for age, hours, job in zip(*DATA.values(), strict=True):
        features = (example := tf.train.Example()).features.feature
        features["age"].int64_list.value.append(int(age[0]))
        features["hours"].float_list.value.extend(hours)
        features["job"].bytes_list.value.append(job[0].encode())
        found.append(example.SerializeToString())
    return tf.constant(found)


def call(folder, name, **inputs):
    """A session loads it as a server does."""
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(folder)).signature_def
        feeds = {signature[name].inputs[key].name: x for key, x in inputs.items()}
        return session.run({key: x.name for key, x in signature[name].outputs.items()}, feeds)


def answers(result):
    return result.model({key: tf.constant(x) for key, x in DATA.items()}).numpy()


def test_a_keras_3_models_signatures_call_the_compressed_model(tmp_path):
    model, module, request = table_model(keras), tf.Module(), examples().numpy()
    inner = keras.Model(model.input, model.get_layer("hidden").output, name="inner")
    module.names, module.weights = name_table(), [weight.value for weight in model.weights]
    module.table = next(x for x in model.layers if isinstance(x, layers.StringLookup)).lookup_table
    specs = [tf.TensorSpec((None, 1), kind) for kind in (tf.float32, tf.float32, tf.string)]
    signatures = {
        "serving_default": from_examples(model, module.names),
        "renamed": tf.function(lambda a, b, c: model({"age": b, "hours": a, "job": c}), specs),
        "embed": tf.function(lambda a, b, c: inner({"age": a, "hours": b, "job": c}), specs),
    }
    tf.saved_model.save(module, str(old := tmp_path / "old"), signatures)
    flags = {"learner": "channel-pruned,uniform-quant", "output_dir": tmp_path / "run"}
    with pytest.raises(KerfError, match=r"embed, renamed, serving_default.*--allow_code"):
        quick(model, {"x_train": DATA}, signatures=old, **flags)
    result = quick(model, {"x_train": DATA}, signatures=old, allow_code=True, **flags)
    new, wanted = tmp_path / "run/serving/1", answers(result)
    got, before = (call(each, "serving_default", examples=request) for each in (new, old))
    np.testing.assert_allclose(got["probabilities"], wanted, atol=1e-5)
    assert np.abs(before["probabilities"] - wanted).max() > 1e-4
    assert got["label"].tolist() == [b"abc"[i : i + 1] for i in wanted.argmax(-1)]
    given = {"a": DATA["hours"], "b": DATA["age"], "c": DATA["job"]}
    np.testing.assert_allclose(call(new, "renamed", **given)["output_0"], wanted, atol=1e-5)
    np.testing.assert_allclose(*(call(x, "embed", **given)["output_0"] for x in (new, old)), 1e-5)
    (warning,) = (text for text in result.report["warnings"] if "uncompressed" in text)
    assert "signature embed" in warning
    sample = json.loads((tmp_path / "run/request.json").read_text())
    assert call(new, sample["signature_name"], **sample["inputs"])["scores"].shape == (1, 3)


def test_a_keras_2_saved_model_brings_its_own_signatures(tmp_path):
    tf_keras = pytest.importorskip("tf_keras")
    model = table_model(tf_keras)
    model.names = name_table()
    model.save(str(old := tmp_path / "old"), signatures=from_examples(model, model.names))
    flags = {"deploy": "serving", "allow_code": True, "output_dir": tmp_path / "run"}
    result = quick(old, {"x_train": DATA}, sparsity=0.5, **flags)
    got = call(tmp_path / "run/serving/1", "serving_default", examples=examples().numpy())
    np.testing.assert_allclose(got["probabilities"], answers(result), atol=1e-5)
