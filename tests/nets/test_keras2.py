import json
import sys

import h5py
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tf_keras import layers as old
from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

import kerf
from kerf.nets.loading import load_model
from kerf.utils.tfmot import load_tfmot
from tests.helpers import job_for, noise, zero_share

IMAGES = noise(40, 6, 6, 3)


def is_plain(model):
    return all(type(layer).__module__.startswith("keras.") for layer in model.layers)


def small():
    tf_keras.utils.set_random_seed(0)
    stack = [old.Conv2D(4, 3, input_shape=(6, 6, 3)), old.BatchNormalization(), old.ReLU()]
    return tf_keras.Sequential([*stack, old.DepthwiseConv2D(2), old.Flatten(), old.Dense(3)])


def test_arguments_that_keras_3_refuses_are_dropped(tmp_path):
    image = tf_keras.Input((6, 6, 3))
    x = old.Conv2DTranspose(4, 2)(old.SeparableConv2D(4, 2)(old.DepthwiseConv2D(2)(image)))
    model = tf_keras.Model(image, old.GRU(3)(old.Reshape((25, 4))(x)))
    model.save(tmp_path / "old.h5")
    loaded = load_model(tmp_path / "old.h5")
    np.testing.assert_allclose(loaded(IMAGES), model(IMAGES), atol=1e-5)
    assert is_plain(loaded)


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_tensorflow_calls_nested_models_and_wrappers_are_translated(tmp_path, suffix):
    image, shared = tf_keras.Input((6, 6, 3), name="image"), old.Dense(4, name="shared")
    x = old.LeakyReLU(0.1)(old.Conv2D(4, 1, name="stem")(image / 2 - 1))
    x = tf.concat([x * tf.nn.relu6(x + 3), shared(shared(x))], axis=-1)[:, 1:, :, ::2]
    x = old.LayerNormalization()(tf.reshape(x, [-1, 30, 4]))
    x = old.Bidirectional(old.LSTM(3))(x + old.MultiHeadAttention(2, 2)(x, x))
    model = tf_keras.Model(image, [small()(image), tf.reduce_mean(x, axis=1, keepdims=True)])
    model.get_layer("stem").trainable = False
    model.save(tmp_path / f"old{suffix}")
    loaded = load_model(tmp_path / f"old{suffix}")
    for ours, theirs in zip(loaded(IMAGES), model(IMAGES), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert is_plain(loaded)
    assert not loaded.get_layer("stem").trainable


@pytest.mark.parametrize("method", ["pruned", "clustered", "quantized"])
def test_tfmots_wrappers_are_taken_off(tmp_path, method):
    tfmot, plain = load_tfmot(), small()
    wanted = plain(IMAGES)
    if method == "pruned":
        schedule = tfmot.sparsity.keras.ConstantSparsity(0.5, 0, frequency=1)
        model = tfmot.sparsity.keras.prune_low_magnitude(plain, schedule)
        model.compile("sgd", "mse")
        steps = [tfmot.sparsity.keras.UpdatePruningStep()]
        model.fit(IMAGES, noise(40, 3), callbacks=steps, verbose=0)
    elif method == "clustered":
        model = tfmot.clustering.keras.cluster_weights(plain, 4)
    else:
        model = tfmot.quantization.keras.quantize_model(plain)
    model.save(tmp_path / "wrapped.h5")
    for given in (model, load_model(tmp_path / "wrapped.h5")):
        net = job_for(given, IMAGES).net
        assert is_plain(net.model)
        got = net([IMAGES])[0]
        np.testing.assert_allclose(
            got, wanted if method == "quantized" else model(IMAGES), atol=1e-5
        )
    assert (zero_share(net.model) > 0.4) == (method == "pruned")


def test_a_lambda_layer_loads_only_with_the_flag(tmp_path):
    stack = [old.Lambda(lambda x: tf.square(x), input_shape=(3,)), old.Dense(2)]
    model, x = tf_keras.Sequential(stack), noise(4, 3)
    model.save(tmp_path / "old.h5")
    with pytest.raises(kerf.KerfError, match="--allow_code"):
        load_model(tmp_path / "old.h5")
    loaded = load_model(tmp_path / "old.h5", allow_code=True)
    np.testing.assert_allclose(loaded(x), model(x), atol=1e-6)


def test_a_file_cannot_name_any_tensorflow_function(tmp_path):
    x = tf_keras.Input((3,))
    tf_keras.Model(x, tf.abs(x)).save(tmp_path / "old.h5")
    with h5py.File(tmp_path / "old.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][1]["config"]["function"] = "print"
        file.attrs["model_config"] = json.dumps(config)
    with pytest.raises(kerf.KerfError, match=r"calls tf\.print"):
        load_model(tmp_path / "old.h5")


def test_an_activation_that_keras_3_changed_is_refused(tmp_path):
    tf_keras.Sequential([old.Dense(2, "hard_sigmoid", input_shape=(3,))]).save(tmp_path / "old.h5")
    with pytest.raises(kerf.KerfError, match="another slope"):
        load_model(tmp_path / "old.h5")


@pytest.mark.parametrize("older", [False, True])
def test_a_saved_model_gives_its_layers_without_loading_its_graph(tmp_path, monkeypatch, older):
    model = small()
    model.save(folder := tmp_path / "10", save_traces=False)
    (tmp_path / "9").mkdir()
    (tmp_path / "9/saved_model.pb").touch()
    if older:  # TensorFlow 2.4 kept the layers in the graph's own file.
        graph = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
        root = SavedMetadata.FromString((folder / "keras_metadata.pb").read_bytes()).nodes[0]
        graph.meta_graphs[0].object_graph_def.nodes[0].user_object.metadata = root.metadata
        (folder / "saved_model.pb").write_bytes(graph.SerializeToString())
        (folder / "keras_metadata.pb").unlink()
    monkeypatch.delattr(tf_keras.models, "load_model")
    np.testing.assert_allclose(load_model(tmp_path)(IMAGES), model(IMAGES), atol=1e-5)


@pytest.mark.parametrize("kind", ["Lambda", "StringLookup"])
def test_a_saved_model_that_needs_its_code_loads_only_with_the_flag(tmp_path, kind):
    x, first = tf.constant([["b"], ["a"], ["c"]]), old.StringLookup(output_mode="multi_hot")
    first.adapt(x)
    if kind == "Lambda":
        x, first = tf.constant(noise(3, 1)), old.Lambda(lambda x: x * 2)
    model = tf_keras.Sequential([tf_keras.Input((1,), dtype=x.dtype), first, old.Dense(2)])
    model.save(tmp_path / "old")
    with pytest.raises(kerf.KerfError, match=f"{kind}.*--allow_code"):
        load_model(tmp_path / "old")
    loaded = load_model(tmp_path / "old", allow_code=True)
    np.testing.assert_allclose(loaded(x), model(x), atol=1e-6)


@pytest.mark.parametrize("missing", ["tf_keras", "tensorflow_model_optimization"])
def test_a_missing_package_comes_with_the_command_that_installs_it(tmp_path, monkeypatch, missing):
    x = tf_keras.Input((3,))
    for name in ("old", "old.h5"):
        tf_keras.Model(x, tf.nn.relu(old.Dense(2)(x))).save(tmp_path / name, save_traces=False)
    monkeypatch.setitem(sys.modules, missing, None)
    version = ".".join(tf.__version__.split(".")[:2])
    for name in ("old", "old.h5"):
        with pytest.raises(kerf.KerfError, match=f'needs {missing}.*no-deps "tf_keras=={version}'):
            load_model(tmp_path / name)
