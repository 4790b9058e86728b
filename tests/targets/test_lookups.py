import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers, ops

from kerf.core.errors import ExportError
from kerf.targets.checking import write_checked
from kerf.targets.litert import LiteRT
from tests.helpers import chain, noise, quick
from tests.targets.exporting import net_of, rounded, serve

RANDOM = np.random.default_rng(0)
CODES = [700, -5, 2**40, 2**40 + 1, 3, 12, 11]
WORDS = ["red", "grün", "blue"]
MODES = ("int", "one_hot", "multi_hot", "count")
TEXTS = np.array(["Good, good film!", "bad", "so good", "odd", "not a bad film at all"] * 12)


def floats(tensors):
    return [ops.cast(each, "float32") for each in tensors]


def test_every_kind_of_lookup_answers_exactly_as_in_keras(tmp_path):
    rows = {
        "code": RANDOM.choice([*CODES, 0, 4, -9, 2**41], (200, 3)),
        "word": RANDOM.choice([*WORDS, "", "pink"], (200, 2)),
        "size": RANDOM.choice([-1.5, 0, 0.25, 1, 7], (200, 2)).astype("float32"),
        "kind": RANDOM.integers(5, size=(200, 3), dtype="int32"),
    }
    types = {"code": "int64", "word": "string", "size": "float32", "kind": "int32"}
    x = {name: keras.Input(rows[name].shape[1:], dtype=types[name], name=name) for name in rows}
    outputs = []
    for mode in MODES:
        outputs += [
            layers.IntegerLookup(vocabulary=CODES, output_mode=mode)(x["code"]),
            layers.IntegerLookup(None, 3, 0, vocabulary=CODES, output_mode=mode)(x["code"]),
            layers.StringLookup(vocabulary=WORDS, mask_token="", output_mode=mode)(x["word"]),
            layers.Discretization([-1, 0.25, 2], output_mode=mode)(x["size"]),
        ]
    outputs += [layers.CategoryEncoding(5, mode)(x["kind"]) for mode in MODES[1:]]
    outputs += [
        layers.CategoryEncoding(5, "multi_hot")(x["kind"][..., None]),
        layers.IntegerLookup(vocabulary=[9, 8, 7], invert=True)(x["kind"]),
        layers.IntegerLookup(vocabulary=[3, 4], output_mode="tf_idf", idf_weights=[0.5, 2])(
            x["code"]
        ),
        layers.IntegerLookup(9, vocabulary=[3], output_mode="count", pad_to_max_tokens=True)(
            x["code"]
        ),
    ]
    net, batch = net_of(keras.Model(x, floats(outputs)), rows)
    predict = write_checked(LiteRT(), net, tmp_path, batch)[0]
    whole = [rows[port.name].astype(object if port.is_text else port.dtype) for port in net.inputs]
    for got, wanted in zip(predict(whole), net.predict(whole), strict=True):
        np.testing.assert_array_equal(got, wanted)
    assert not (tmp_path / "vocabularies.json").exists()


def test_a_lookup_that_refuses_unknown_values_does_so_in_the_file(tmp_path):
    lookup = layers.IntegerLookup(vocabulary=CODES, num_oov_indices=0)
    model = chain((1,), lookup, layers.Embedding(7, 2), dtype="int64")
    net, batch = net_of(model, RANDOM.choice(CODES, (40, 1)))
    predict, error, _ = write_checked(LiteRT(), net, tmp_path, batch)
    assert error == 0
    with pytest.raises(RuntimeError, match="out of bounds"):
        predict([np.array([[4]])])


def test_an_app_can_make_the_ids_of_its_text_from_the_vocabulary(tmp_path):
    text, stars = keras.Input((), dtype="string", name="review"), keras.Input((1,), name="stars")
    known = ["good", "bad", "film"]
    tokens = layers.TextVectorization(vocabulary=known, output_sequence_length=4)(text)
    mean = layers.GlobalAveragePooling1D()(layers.Embedding(5, 16, mask_zero=True)(tokens))
    counts = layers.TextVectorization(vocabulary=known, output_mode="count")(text)
    joined = layers.Concatenate()([mean, *floats([counts]), stars])
    model = keras.Model([text, stars], layers.Dense(2, "softmax")(layers.Dense(16, "relu")(joined)))
    data = {"x_train": [TEXTS, noise(60, 1)]}
    result = quick(model, data, learner="uniform-quant", exports="litert", output_dir=tmp_path)
    assert "int8" in result.report["files"]["litert"]["kernel_types"]

    recipes = json.loads((tmp_path / "vocabularies.json").read_text("utf-8"))["inputs"]
    file = Interpreter(str(tmp_path / "model.tflite"))
    assert list(recipes) == ["review_ids", "review_ids_1"]
    assert [len(each["shape"]) for each in file.get_input_details()] == [2, 2, 2]
    words, feeds = ["good"] * 9 + ["odd", "film"], {"stars": np.float32([[0.5]])}
    for name, recipe in recipes.items():
        ids = [recipe["tokens"].index(w if w in recipe["tokens"] else "[UNK]") for w in words]
        feeds[name] = np.int32([[*ids, recipe["padding"]][: recipe["output_sequence_length"]]])
    (got,) = file.get_signature_runner()(**feeds).values()
    wanted = result.model([tf.constant([" ".join(words)]), tf.constant(feeds["stars"])])
    np.testing.assert_allclose(got, wanted, atol=0.02)


def test_what_is_hashed_comes_in_as_ids_and_the_rest_stays_raw(tmp_path):
    rows = {"city": RANDOM.choice(WORDS, (60, 1)), "shop": RANDOM.choice(CODES, (60, 1))}
    city, shop = (
        keras.Input((1,), dtype="string", name="city"),
        keras.Input((1,), dtype="int64", name="shop"),
    )
    number = layers.IntegerLookup(vocabulary=CODES)(shop)
    parts = [
        layers.Hashing(6, output_mode="one_hot")(city),
        layers.StringLookup(vocabulary=WORDS[:1], num_oov_indices=3, output_mode="multi_hot")(city),
        layers.HashedCrossing(5, output_mode="one_hot")((layers.Hashing(9)(city), number)),
        number,
    ]
    model = keras.Model([city, shop], layers.Dense(2)(layers.Concatenate()(floats(parts))))
    net, batch = net_of(model, rows)
    assert write_checked(LiteRT(), net, tmp_path, batch)[1] < 1e-5
    names = Interpreter(str(tmp_path / "model.tflite")).get_signature_runner().get_input_details()
    assert set(names) == {"city_ids", "city_ids_1", "city_shop_ids", "shop"}
    with pytest.raises(ExportError, match="a server would send raw values"):
        serve(net, batch, tmp_path, form="litert")


def test_no_served_file_holds_a_row_of_the_data_or_a_path(tmp_path):
    (words := tmp_path / "words.txt").write_text("red\nblue\n", "utf-8")
    word, size = keras.Input((1,), dtype="string"), keras.Input((2,))
    code = layers.StringLookup(vocabulary=str(words), output_mode="one_hot")(word)
    model = keras.Model([word, size], layers.Dense(2)(layers.Concatenate()(floats([code, size]))))
    sizes = noise(40, 2)
    net, batch = net_of(model, [np.array([["red"], ["Jane Doe"]] * 20), sizes])
    (run := tmp_path / "run").mkdir()
    quantized = rounded(net, calibration=batch)
    assert serve(net, batch, run, quantized)[1] < 1e-5
    write_checked(LiteRT(), net, run, batch, quantized)
    contents = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert b"blue" in contents
    for private in (b"Jane Doe", str(tmp_path).encode(), *(row.tobytes() for row in sizes)):
        assert private not in contents
