"""A model's decoder is left out of compression, and is exact in every file."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers, ops

import kerf
from kerf.nets.decoding import joined
from kerf.targets.litert.suppression import builtin_suppression
from tests.helpers import job_for, noise, quick

NAMES = ("boxes", "scores", "classes", "count")


class Suppress(layers.Layer):
    def call(self, offsets, scores):
        corners = tf.reshape(tf.range(16.0), (1, 16, 1)) / 20 + 0.1 * tf.tanh(offsets)
        boxes = corners + tf.constant([0, 0, 0.3, 0.3])
        found = tf.image.combined_non_max_suppression(boxes[:, :, None], scores, 3, 5, 0.4, 0.3)
        return dict(zip(NAMES, found, strict=True))


class Padded(layers.Layer):
    def call(self, offsets, scores):
        boxes = tf.concat([offsets[..., :2], offsets[..., :2] + tf.exp(offsets[..., 2:])], -1)
        best = tf.reduce_max(scores, -1)
        kept, _ = tf.image.non_max_suppression_padded(boxes, best, 4, pad_to_max_output_size=True)
        return {"scores": tf.gather(best, tf.reshape(kept, (-1, 4)), batch_dims=1)}


class Wrapped(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.body, self.head = layers.Dense(16, activation="relu"), layers.Dense(16 * 7)
        self.suppress = Suppress()

    def call(self, x):
        x = ops.reshape(self.head(self.body(ops.reshape(x, (-1, 64)))), (-1, 16, 7))
        return self.suppress(x[..., :4], ops.sigmoid(x[..., 4:]))


def detector(decoder=Suppress):
    image = keras.Input((8, 8, 1), name="image")
    x = layers.Conv2D(16, 3, 2, "same", activation="relu", name="stem")(image)
    offsets = layers.Reshape((16, 4), name="offsets")(layers.Conv2D(4, 1, name="box")(x))
    scores = layers.Reshape((16, 3))(layers.Conv2D(3, 1, name="kind")(x))
    scores = layers.Activation("softmax", name="chances")(scores)
    return keras.Model(image, decoder(name="decode")(offsets, scores), name="detector")


def best_score(predict, batches):
    return np.mean([predict(x)["scores"][:, 0].mean() for x, _ in batches])


def test_the_heads_are_compared_and_every_file_decodes_as_the_model_does(tmp_path):
    model, x = detector(), noise(96, 8, 8, 1)
    boxes = [np.ones((row % 3, 4)) for row in range(len(x))]
    flags = {"learner": "channel-pruned,uniform-quant", "evaluate": best_score}
    exports = ("keras", "litert", "serving", "packed")
    result = quick(model, (x, {"boxes": boxes}), **flags, exports=exports, output_dir=tmp_path)
    files, small = result.report["files"], result.model
    assert set(files["litert"]["likeness"]) == {"offsets", "chances"}
    assert small.get_layer("stem").filters < 16 and small.count_params() < model.count_params()
    for name in exports:
        assert files[name]["metric"] == pytest.approx(result.report["before"]["metric"], rel=0.1)
    wanted = small(x[:4])
    served = tf.saved_model.load(str(tmp_path / "serving/1")).signatures["serving_default"]
    packed = kerf.load(tmp_path, custom_objects={"Suppress": Suppress})
    for got in (served(image=tf.constant(x[:4])), packed(x[:4])):
        for name in NAMES:
            np.testing.assert_allclose(got[name], wanted[name], atol=1e-5)
    interpreter = Interpreter(model_path=str(tmp_path / "model.tflite"))
    got = interpreter.get_signature_runner()(image=x[:1])
    assert got.keys() == set(NAMES) and got["count"] == wanted["count"][0]
    np.testing.assert_allclose(got["scores"], wanted["scores"][:1], atol=0.02)
    types = {t["index"]: t["dtype"] for t in interpreter.get_tensor_details()}
    read = {op["op_name"]: types[op["inputs"][0]] for op in interpreter._get_ops_details()}
    assert read["TANH"] == read["NON_MAX_SUPPRESSION_V4"] == np.float32


def test_a_decoder_with_a_loop_goes_after_integer_heads_and_counts_in_the_bytes(tmp_path):
    flags = {"learner": "uniform-quant", "activation_bits": 8, "evaluate": best_score}
    report = quick(detector(Padded), noise(64, 8, 8, 1), **flags, output_dir=tmp_path).report
    file = report["files"]["litert"]
    assert file["activations"] == {"int8": 3}
    assert file["bytes"] == (tmp_path / "model.tflite").stat().st_size
    assert file["metric"] == pytest.approx(report["before"]["metric"], abs=0.01)


def test_a_subclassed_model_is_opened_to_find_its_decoder():
    model, x = Wrapped(), noise(32, 8, 8, 1)
    wanted, net = model(x), job_for(model, x).net
    assert [port.shape for port in net.outputs] == [(112,)]
    np.testing.assert_allclose(joined(net).nested_outputs([x])["boxes"], wanted["boxes"], atol=1e-6)
    result = quick(model, x, sparsity=0.5)
    assert isinstance(result.model, Wrapped) and "--evaluate" in result.report["warnings"][0]


def test_a_classifier_with_labels_and_a_top_k_output_stays_whole():
    scores = layers.Dense(5, activation="softmax")(x := keras.Input((4,)))
    model = keras.Model(x, {"scores": scores, "best": ops.top_k(scores, 2)[0]})
    job = job_for(model, (noise(40, 4), {"scores": np.arange(40) % 5}))
    assert job.net.decoder is None and job.task.by_accuracy


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("limits", [(3, 5, False), (2, 20, False), (2, 20, True)])
def test_suppression_by_class_equals_the_combined_op(shared, limits):
    corners = noise(1, 30, 1 if shared else 4, 2) / 3 + 0.4
    boxes, scores = np.concatenate([corners, corners + 0.4], -1), noise(1, 30, 4, seed=1)
    given = (boxes, scores, *limits[:2], 0.3, 1.0, limits[2])
    wanted = tf.image.combined_non_max_suppression(*given)
    with builtin_suppression():
        got = tf.image.combined_non_max_suppression(*map(tf.constant, given[:2]), *given[2:])
    assert type(got) is not type(wanted)
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs)
