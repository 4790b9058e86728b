"""--serving_runtime chooses among forms, and each is checked as a server would load it."""

import os
import re
import subprocess
import sys
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers
from keras import layers
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from kerf.core.errors import ExportError, KerfError
from kerf.core.workload import Workload
from kerf.targets.footprint import footprint
from kerf.targets.serving import Serving, onednn_ops
from kerf.targets.serving.warm_up import WARM_UP
from kerf.targets.serving.workloads import in_tensorflow
from tests.c_loader import Served
from tests.helpers import chain, noise, quick, randomised
from tests.targets.exporting import net_of, rounded, serve

needs_onednn = pytest.mark.skipif(not onednn_ops.are_registered(), reason="no oneDNN kernels")

WITHOUT_VNNI = """
import sys, numpy as np, tensorflow as tf
signature = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
np.save(sys.argv[2], signature(image=tf.constant(np.load(sys.argv[2])))["score"])
"""


@pytest.mark.parametrize("bits", [8, 3])
def test_the_low_memory_form_holds_no_float_kernel(tmp_path, bits):
    net, x = net_of(chain((51,), layers.Dense(41)), noise(40, 51))
    assert serve(net, x, tmp_path, rounded(net, bits), "low-memory")[1] < 1e-5
    variables = tf.saved_model.load(tmp_path / "serving/1").variables
    weights = 51 * 41 if bits == 8 else (51 * 41 + 1) // 2
    assert sum(variable.numpy().nbytes for variable in variables) == weights + 2 * 4 * 41


def test_resident_memory_tells_the_forms_apart_whatever_was_loaded_before(tmp_path):
    net, x = net_of(chain((1000,), layers.Dense(1000)), noise(40, 1000))
    quantized, held = rounded(net), {}
    for form in ("portable", "low-memory"):
        serve(net, x, tmp_path / form, quantized, form)
        load = partial(Serving().exporter.load, net, tmp_path / form / "serving")
        held[form] = footprint(load).resident_bytes
    if held["portable"] is None:
        pytest.skip("this C library doesn't count its allocations")
    assert 1e6 <= held["low-memory"] < 3e6 and 4e6 <= held["portable"] < 9e6


@pytest.fixture(scope="module")
def x86(tmp_path_factory):
    keras.utils.set_random_seed(0)
    image = keras.Input((5, 6, 128), name="image")
    x = layers.Conv2D(128, 3, 2, "same", use_bias=False)(image)
    x = layers.Conv2D(128, 1, activation="relu")(layers.BatchNormalization()(x))
    x = layers.Reshape((9, 8))(layers.Conv2D(8, 1)(x))
    x = layers.EinsumDense("abc,cde->abde", (9, 2, 4), bias_axes="de")(x)
    model = randomised(keras.Model(image, layers.Dense(3, name="score")(layers.Flatten()(x))))
    folder, (net, x) = tmp_path_factory.mktemp("x86"), net_of(model, noise(40, 5, 6, 128))
    return folder / "serving/1", net, x, serve(net, x, folder, rounded(net, 8, x), "x86")[2]


@needs_onednn
def test_x86_has_integer_kernels_and_no_answer_depends_on_the_rest_of_its_batch(x86):
    folder, net, (x,), written = x86
    assert written.figures["kernel_types"] == {"int8": 4, "float32": 1}
    served = Served(folder)
    ops = [node.op for node in served.meta_graph.graph_def.node]
    # The kernel is there once more, for the check at load.
    assert ops.count("_MklQuantizedConv2D") == 5 and ops.count("Conv2D") == 1
    alone = served({"image": x[:1]})["score"]
    together, (wanted,) = served({"image": x})["score"], net.predict([x])
    assert 0 < np.linalg.norm(together - wanted) < 0.04 * np.linalg.norm(wanted)
    beside_huge = served({"image": np.concatenate([x[:1], 1e4 * x[1:]])})["score"][:1]
    np.testing.assert_allclose(beside_huge, alone, atol=0.01)


@needs_onednn
def test_x86_answers_the_same_without_vnni_and_has_no_plain_loop(x86, tmp_path):
    folder, _, (x,), _ = x86
    np.save(file := tmp_path / "values.npy", x)
    older = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "TF_ENABLE_ONEDNN_OPTS": "0"}
    command = [sys.executable, "-c", WITHOUT_VNNI, folder, file]
    log = subprocess.check_output(command, env=older | {"ONEDNN_VERBOSE": "1"}, text=True)
    kernels = re.findall(r"exec,cpu,(?:convolution|inner_product|matmul),([^,]*),.*u8", log)
    assert len(kernels) == 5 and all("avx2" in name for name in kernels)
    np.testing.assert_allclose(np.load(file), Served(folder)({"image": x})["score"], atol=0.01)


@needs_onednn
def test_x86_fails_at_load_where_its_kernels_are_missing_or_wrong(x86, tmp_path, monkeypatch):
    folder, net, x, _ = x86
    content = (folder / "saved_model.pb").read_bytes()
    (tmp_path / "variables").symlink_to(folder / "variables")
    (tmp_path / "saved_model.pb").write_bytes(content.replace(b"QuantizedMklOp", b"SomeOtherLabel"))
    with pytest.raises(AssertionError, match="No OpKernel"):
        Served(tmp_path)
    matmul = onednn_ops.matmul
    monkeypatch.setattr(onednn_ops, "matmul", lambda *pair: tf.minimum(matmul(*pair), 2.0**15))
    with pytest.raises(ExportError, match="t work here"):
        serve(net, x, tmp_path / "wrong", rounded(net.copy(), 8, x), "x86")


@needs_onednn
def test_x86_leaves_a_layer_float_if_one_input_dwarfs_the_others(tmp_path):
    net, x = net_of(chain((4,), layers.Dense(8, name="raw"), layers.Dense(3)), noise(40, 4))
    net.weights["raw/kernel"].assign(noise(4, 8) * np.float32([[0], [1], [1], [1]]))
    x = [x[0] + np.float32([500, 0, 0, 0])]
    written = serve(net, x, tmp_path, rounded(net, 8, x), "x86")[2]
    assert written.notes == ["raw/kernel stays float, as 7 bits are too few for its inputs"]


@needs_onednn
def test_x86_answers_as_the_model_does_on_rare_large_amounts_and_beyond_them(tmp_path):
    x = noise(2000, 6)
    x[:3, 0] = 300, 900, 2000
    model = chain((6,), layers.Dense(32, "relu", name="raw"), layers.Dense(1))
    model.layers[0].kernel.assign(noise(6, 32) * np.float32([[0.002], *[[1]] * 5]))
    data = {
        "train": (x, np.asarray(model(x))),
        "val": (x[3:99] + 1, np.asarray(model(x[3:99] + 1))),
    }
    data["test"] = (x[3:99] - 1, np.asarray(model(x[3:99] - 1)))
    flags = {"serving_runtime": "x86", "exports": "serving", "output_dir": tmp_path}
    result = quick(model, data, learner="uniform-quant", **flags)
    assert any("raw/kernel stays float" in each for each in result.report["warnings"])
    probe, served = np.concatenate([x[:20], 50 * x[:20]]), Served(tmp_path / "serving/1")
    (got,) = served(dict.fromkeys(served.signature.inputs, probe)).values()
    for rows in (slice(20), slice(20, 40)):
        wanted = np.asarray(result.model(probe[rows]))
        np.testing.assert_allclose(got[rows], wanted, atol=0.03 * wanted.std())


@needs_onednn
@pytest.mark.parametrize("taps", [1, 9])
def test_an_integer_kernel_can_be_timed_by_itself(taps):
    assert np.isfinite(in_tensorflow(Workload(False, 4, taps, 128, 128, bits=8), 2, 1)())


class LiteRTSession:
    """This follows tensorflow_serving's tflite_session.cc, and LiteRT's signature_def_util.cc."""

    def __init__(self, version):
        content = (version / "model.tflite").read_bytes()
        model = schema.ModelT.InitFromPackedBuf(content, 0)
        (entry,) = (each for each in model.metadata if each.name == b"signature_defs_metadata")
        table = flexbuffers.GetRoot(bytes(model.buffers[entry.buffer].data)).AsMap
        assert table["serving_default"].IsString and len(table) == 1
        text = bytes(table["serving_default"].AsStringBytes).partition(b"\0")[0]  # A C string.
        self.signature = tf.compat.v1.MetaGraphDef().signature_def["serving_default"]
        self.signature.ParseFromString(text)
        self._interpreter = Interpreter(model_content=content)
        self._interpreter.allocate_tensors()
        ports = (*self._interpreter.get_input_details(), *self._interpreter.get_output_details())
        self._indices = {port["name"]: port["index"] for port in ports}

    def __call__(self, inputs):
        interpreter = self._interpreter
        assert set(inputs) == set(self.signature.inputs)
        for name, values in inputs.items():
            index = self._indices[self.signature.inputs[name].name]
            if values.shape != interpreter.get_tensor(index).shape:
                interpreter.resize_tensor_input(index, values.shape)
                interpreter.allocate_tensors()
            interpreter.set_tensor(index, values)
        interpreter.invoke()
        outputs = self.signature.outputs.items()
        return {name: interpreter.get_tensor(self._indices[info.name]) for name, info in outputs}


def test_litert_form_has_one_signature_and_one_warm_up_for_either_runtime(tmp_path):
    signal = keras.Input((None, 3), name="signal")
    x = layers.GlobalAveragePooling1D(name="summary")(layers.Conv1D(8, 3, name="taps")(signal))
    model, values = keras.Model(signal, [layers.Dense(2, name="score")(x), x]), noise(64, 7, 3)
    flags = {"serving_runtime": "litert", "exports": "serving", "integer_io": True}
    result = quick(model, values, learner="uniform-quant", output_dir=tmp_path, **flags)
    assert "tensorflow/serving --prefer_tflite_model=true" in result.summary()
    assert result.report["files"]["serving"]["kernel_types"] == {"int8": 2}
    version = tmp_path / "serving/1"
    (record,) = tf.data.TFRecordDataset(str(version / WARM_UP)).as_numpy_iterator()
    request = PredictionLog.FromString(record).predict_log.request
    sessions = Served(version), LiteRTSession(version)
    for session in sessions:
        assert session.signature.method_name == "tensorflow/serving/predict"
        session({name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()})
        got = session({"signal": values[:5]})
        for name, wanted in zip(("score", "summary"), result.model(values[:5]), strict=True):
            assert session.signature.outputs[name].dtype == tf.float32.as_datatype_enum
            assert np.linalg.norm(got[name] - wanted) < 0.15 * np.linalg.norm(wanted)


def test_a_form_is_refused_if_no_saved_model_is_written():
    with pytest.raises(KerfError, match="--serving_runtime x86 takes the serving export"):
        quick(None, None, serving_runtime="x86", exports="keras")


def test_a_deployed_file_that_gains_nothing_says_what_to_try(tmp_path, monkeypatch):
    monkeypatch.setattr("kerf.run.exports.time_alternately", lambda runners: [1.0] * len(runners))
    model, flags = chain((8,), layers.Dense(4)), {"exports": "serving", "deploy": "serving"}
    result = quick(model, noise(40, 8), sparsity=0.1, output_dir=tmp_path, **flags)
    (warning,) = (text for text in result.report["warnings"] if "gains nothing" in text)
    assert "1.00 of the original's bytes" in warning and "--serving_runtime x86" in warning
    assert result.report["files"]["serving"]["load_ms"] > 0
