"""Whatever stock `model.export` serves, Kerf serves, in no more bytes than it needs."""

import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from kerf.targets.serving.layouts import best_layout
from kerf.targets.serving.storage import compact
from kerf.utils.files import size_on_disk
from tests.c_loader import Served
from tests.helpers import chain, noise, randomised
from tests.targets.exporting import net_of, rounded, serve


def ops_in(folder):
    graph = Served(folder / "serving/1").meta_graph.graph_def
    return {n.op for n in (*graph.node, *(n for f in graph.library.function for n in f.node_def))}


def answer(folder, x):
    served = Served(folder / "serving/1")
    (got,) = served(dict.fromkeys(served.signature.inputs, x)).values()
    return got


@settings(max_examples=40)
@given(st.integers(1, 9000), st.floats(0, 1), st.integers(1, 9), st.integers(0, 99))
def test_compact_storage_loses_nothing_and_never_grows(count, zeros, bits, seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (count, 1))
    values = rng.normal(size=(count, 1)).astype("float32") if bits == 9 else values.astype("int8")
    values[rng.random((count, 1)) < zeros] = 0
    stored = compact(values)
    expanded = stored.expand({name: tf.constant(part) for name, part in stored.parts.items()})
    np.testing.assert_array_equal(expanded, values, strict=True)
    size = sum(part.nbytes for part in stored.parts.values())
    assert size <= best_layout(values, count).size <= values.nbytes


@pytest.mark.parametrize(
    ("sparsity", "bits", "most"), [(0.75, 32, 0.3), (0, 8, 0.27), (0, 3, 0.11), (0.9, 8, 0.08)]
)
def test_weights_are_stored_compactly_and_expanded_only_at_load(tmp_path, sparsity, bits, most):
    net, x = net_of(chain((400,), layers.Dense(400, name="wide")), noise(40, 400))
    kernel = net.weights["wide/kernel"]
    kernel.assign(np.where(np.random.default_rng(0).random((400, 400)) < sparsity, 0, kernel))
    serve(net, x, tmp_path, rounded(net, bits) if bits < 32 else None)
    assert size_on_disk(tmp_path / "serving") < most * 4 * net.model.count_params()
    np.testing.assert_allclose(answer(tmp_path, x[0]), net.predict(x)[0], atol=1e-5)
    meta = Served(tmp_path / "serving/1").meta_graph
    (output,) = meta.signature_def["serving_default"].outputs.values()
    each_call = tf.compat.v1.graph_util.extract_sub_graph(meta.graph_def, [output.name[:-2]])
    plumbing = {"Placeholder", "VarHandleOp", "ReadVariableOp", "Identity", "NoOp"}
    assert {node.op for node in each_call.node} - plumbing == {"MatMul", "BiasAdd"}


def test_no_batch_norm_is_left_and_python_loads_the_folder_too(tmp_path):
    model = chain(
        (6, 6, 3),
        layers.Conv2D(8, 3, use_bias=False),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.BatchNormalization(name="unfoldable"),
    )
    net, x = net_of(randomised(model), noise(40, 6, 6, 3))
    serve(net, x, tmp_path, rounded(net, 4))
    assert not {"Rsqrt", "FusedBatchNormV3", "SaveV2"} & ops_in(tmp_path)
    layer = keras.layers.TFSMLayer(tmp_path / "serving/1", call_endpoint="serving_default")
    np.testing.assert_allclose(layer(x[0])["unfoldable"], net.predict(x)[0], atol=1e-5)


def test_tables_and_text_are_served_without_the_files_that_they_came_from(tmp_path):
    (words := tmp_path / "words.txt").write_text("thé\nblue\n", "utf-8")
    inputs = {
        "colour": keras.Input((1,), dtype="string", name="colour"),
        "item": keras.Input((1,), dtype="int64", name="item"),
        "review": keras.Input((), dtype="string", name="review"),
    }
    codes = [
        layers.StringLookup(vocabulary=str(words), encoding="utf-8")(inputs["colour"]),
        layers.IntegerLookup(vocabulary=[700, 5])(inputs["item"]),
        layers.TextVectorization(vocabulary=["good"], output_sequence_length=2)(inputs["review"]),
    ]
    parts = [layers.Flatten()(layers.Embedding(4, 3)(each)) for each in codes]
    model = keras.Model(inputs, layers.Dense(2, name="score")(layers.Concatenate()(parts)))
    rows = {
        "colour": np.array([["thé"], ["blue"], ["new"]] * 14),
        "item": np.array([[5], [700], [6]] * 14),
        "review": np.array(["Good, good!", "bad", "so good"] * 14),
    }
    net, x = net_of(model, rows)
    serve(net, x, tmp_path, rounded(net))
    request = json.loads((tmp_path / "request.json").read_text())["inputs"]
    assert request == {"colour": [["0"]], "item": [[0]], "review": ["0"]}
    wanted = net.predict(x)[0]
    assert len(np.unique(wanted, axis=0)) == 3
    words.unlink()
    loaded = tf.saved_model.load(shutil.move(tmp_path / "serving/1", tmp_path / "moved"))
    given = {port.name: tf.constant(values) for port, values in zip(net.inputs, x, strict=True)}
    got = loaded.signatures["serving_default"](**given)["score"]
    np.testing.assert_allclose(got, wanted, atol=1e-6)


class ScaledByFile(layers.Layer):
    def __init__(self, path, **options):
        super().__init__(**options)
        self.source, self.file = path, tf.saved_model.Asset(path)

    def get_config(self):
        return {**super().get_config(), "path": self.source}

    def call(self, x):
        return x * tf.strings.to_number(tf.io.read_file(self.file))


def test_a_layers_asset_travels_with_the_model(tmp_path):
    (factor := tmp_path / "factor.txt").write_text("3")
    model = chain((1,), layers.IntegerLookup(vocabulary=[9, 4]), dtype="int64")
    model.add(layers.Embedding(3, 2, name="table"))
    model.add(ScaledByFile(str(factor)))
    net, x = net_of(model, np.array([[4], [9], [1]] * 14))
    serve(net, x, tmp_path)
    factor.unlink()
    wanted = 3 * net.weights["table/embeddings"].numpy()[[[2], [1], [0]]]
    np.testing.assert_allclose(answer(tmp_path, np.array([[4], [9], [1]])), wanted, rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        (layers.Conv1D, (9, 4), {"groups": 2}),
        (layers.Conv1D, (9, 4), {"groups": 4, "padding": "causal", "dilation_rate": 2}),
        (layers.Conv2D, (5, 5, 4), {"groups": 2, "strides": 2, "padding": "same"}),
        (layers.Conv2D, (4, 4, 4), {"data_format": "channels_first"}),
        (layers.Conv3D, (4, 4, 4, 4), {"groups": 2}),
    ],
)
def test_convolutions_that_keras_compiles_with_xla_have_plain_ops(tmp_path, kind, shape, options):
    model, x = randomised(chain(shape, kind(4, 3, **options))), noise(40, *shape)
    try:
        wanted = model(x)
    except tf.errors.OpError:
        pytest.skip("this Keras can't run the layer on a CPU")
    assert not serve(*net_of(model, x), tmp_path)[2].notes
    assert b"_XlaMustCompile" not in (tmp_path / "serving/1/saved_model.pb").read_bytes()
    np.testing.assert_allclose(answer(tmp_path, x), wanted, atol=1e-5)


@pytest.mark.parametrize("shape", [(5, 4), (None, 4), (None, 2, 4)])
def test_a_dense_layer_on_a_sequence_is_one_product(tmp_path, shape):
    model = randomised(chain(shape, layers.Dense(3, "softmax")))
    x = noise(40, *(size or 5 for size in shape))
    serve(*net_of(model, x), tmp_path)
    assert not {"GatherV2", "Prod", "BatchMatMulV2"} & ops_in(tmp_path)
    np.testing.assert_allclose(answer(tmp_path, x), model(x), atol=1e-6)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_model_in_half_precision_has_float32_ports(tmp_path, policy):
    model, x = chain((4,), layers.Dense(3, dtype=policy)), noise(40, 4)
    serve(*net_of(model, x), tmp_path)
    got = answer(tmp_path, x)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, tf.cast(model(x), tf.float32), atol=0.05)


@pytest.mark.parametrize("name", ["run[1]", "a*b?", "back\\slash"])
def test_a_folder_whose_name_looks_like_a_pattern_works(tmp_path, name):
    net, x = net_of(chain((4,), layers.Dense(3)), noise(40, 4))
    assert serve(net, x, tmp_path / name)[1] < 1e-6
