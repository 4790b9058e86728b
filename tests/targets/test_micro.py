"""The files are run in TFLite Micro's own interpreter, and their sources are compiled."""

import re
import shutil
import subprocess

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerf
from kerf.core.errors import ExportError
from kerf.core.quantized import Quantized
from kerf.targets.checking import write_checked
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.micro import Micro
from kerf.targets.micro.arena import arrangements
from kerf.targets.micro.exporter import as_ports
from kerf.targets.micro.integer_file import integer_file
from kerf.targets.micro.interpreter import Interpreter
from tests.helpers import chain, noise, quick, randomised
from tests.targets.exporting import many_ops, net_of, rounded

runtime = pytest.importorskip("tflite_micro").runtime

RESOLVER = """
enum TfLiteStatus { kTfLiteOk };
#define TF_LITE_ENSURE_STATUS(a) if ((a) != kTfLiteOk) return a
namespace tflite { template <int count> struct MicroMutableOpResolver {
  int left = count;
  %s
}; }
"""
MAIN = """
#include <cstdio>
#include "model.h"
#include "op_resolver.h"
#include "test_vector.h"
int main() {
  KerfOpResolver resolver;
  KerfAddOps(resolver);
  std::fwrite(kerf_model, 1, KERF_MODEL_BYTES, stdout);
  std::fwrite(kerf_test_input_0, 1, KERF_INPUT_0_SIZE, stdout);
  std::fwrite(kerf_test_output_0, 1, KERF_OUTPUT_0_SIZE, stdout);
  return resolver.left || (uintptr_t)kerf_model % 16 || KERF_INPUT_0_SCALE <= 0;
}
"""


def written(model, x, folder, bits=8):
    """The file, its notes, and each output's relative distance from the model's."""
    net, inputs = net_of(model, x)
    given = Quantized(calibration=[inputs], activation_bits=bits)
    predict, _, notes = write_checked(Micro(), net, folder, inputs, given)
    pairs = zip(predict(inputs), net.predict(inputs), strict=True)
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]
    return File((folder / "model.tflite").read_bytes()), notes, errors


def op_names(file):
    return [file.name(op) for op in file.model.subgraphs[0].operators]


@pytest.fixture(scope="module")
def run(convnet, digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("micro")
    budgets = {"max_ram": "5KB", "max_bytes": "7KB", "exports": "micro", "search": "sensitivity"}
    return folder, quick(convnet, digits, learner="auto", output_dir=folder, rollouts=8, **budgets)


def test_auto_meets_flash_and_ram_together_by_the_interpreters_own_figure(run):
    folder, result = run
    file, content = result.report["files"]["micro"], (folder / "model.tflite").read_bytes()
    assert not result.report["unmet"] and file["metric"] > 0.8
    assert 6000 < len(content) <= 7000 and file["ram_bytes"] <= 5000 < file["ram_bytes_before"]
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=file["ram_bytes"])
    for port in (interpreter.get_input_details(0), interpreter.get_output_details(0)):
        assert port["dtype"] == np.int8 and port["shape"][0] == 1
    with pytest.raises(ExportError):
        Interpreter()._checked("load", content, file["ram_bytes"] - 16)
    assert (
        f"#define KERF_ARENA_BYTES {file['ram_bytes']}\n" in (folder / "micro/model.h").read_text()
    )
    assert re.search(rf"model.tflite RAM +[\d,]+ +{file['ram_bytes']:,}", result.summary())
    shares = (file[key] / file[f"{key}_before"] for key in ("bytes", "ram_bytes"))
    gain = "model.tflite, for micro: {:.2f} of the bytes, {:.2f} of the RAM; accuracy from"
    assert result.summary().startswith(gain.format(*shares))
    page = (folder / "report.html").read_text()
    assert page.index("model.tflite RAM") < page.index("model.tflite accuracy")


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
def test_the_sources_compile_and_hold_the_file_and_a_true_test_vector(run, tmp_path):
    """TFLite Micro's headers aren't in its wheel, so a resolver with only these ops stands in."""
    sources, content = run[0] / "micro", (run[0] / "model.tflite").read_bytes()
    header = tmp_path / "tensorflow/lite/micro/micro_mutable_op_resolver.h"
    header.parent.mkdir(parents=True)
    names = ("Add", "Conv2D", "FullyConnected", "MaxPool2D", "Reshape", "Softmax")
    methods = (f"TfLiteStatus Add{name}() {{ --left; return kTfLiteOk; }}" for name in names)
    header.write_text(RESOLVER % " ".join(methods))
    (tmp_path / "main.cc").write_text(MAIN)
    strict = ["-Wall", "-Wextra", "-Werror", f"-I{sources}", "-I."]
    for command in (
        ["gcc", "-std=c99", *strict, "-c", *sources.glob("*.c")],
        ["g++", *strict, "main.cc", "model.o", "test_vector.o"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "a.out"], capture_output=True, check=True).stdout
    assert printed[: len(content)] == content
    given, wanted = np.split(np.frombuffer(printed[len(content) :], np.int8), [64])
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=20_000)
    interpreter.set_input(given.reshape(1, 8, 8, 1), 0)
    interpreter.invoke()
    np.testing.assert_array_equal(interpreter.get_output(0)[0], wanted)


def test_channel_pruned_meets_max_ram_and_its_float_weights_are_rounded(convnet, digits, tmp_path):
    options = {"learner": "channel-pruned", "max_ram": 5000, "exports": "micro"}
    report = quick(convnet, digits, output_dir=tmp_path, **options).report
    file = report["files"]["micro"]
    assert 4600 < file["ram_bytes"] <= 5000 and file["kernel_types"] == {"int8": 4}
    assert file["metric"] == pytest.approx(report["after"]["metric"], abs=0.02)


def test_a_ram_that_is_out_of_reach_is_refused_with_the_least(convnet, digits):
    with pytest.raises(kerf.KerfError, match=r"--max_ram 1,000 is out of reach.*about \d,\d{3}"):
        quick(convnet, digits, learner="channel-pruned", max_ram=1000)


@pytest.mark.parametrize(("bits", "kind", "most"), [(8, Type.INT8, 0.1), (16, Type.INT16, 0.01)])
def test_the_common_ops_run(tmp_path, bits, kind, most):
    file, notes, errors = written(*many_ops(), tmp_path, bits)
    graph = file.model.subgraphs[0]
    assert {graph.tensors[port].type for port in (*graph.inputs, *graph.outputs)} == {kind}
    assert notes.figures["kernel_types"] == {"int8": 2} and max(errors) < most


@pytest.mark.parametrize("bits", [8, 16])
def test_each_lstm_is_one_op_and_forgets_the_sample_before(tmp_path, bits):
    table = layers.Embedding(30, 8, keras.initializers.RandomNormal(0, 1))
    both = layers.Bidirectional(layers.LSTM(8, return_sequences=True))
    model = randomised(chain((20,), table, both, layers.LSTM(12), layers.Dense(3), dtype="int32"))
    tokens = np.random.default_rng(0).integers(30, size=(60, 20))
    file, _, (error,) = written(model, tokens, tmp_path, bits)
    names = op_names(file)
    assert names.count("UNIDIRECTIONAL_SEQUENCE_LSTM") == 3 and len(names) <= 12 and error < 0.01


def test_a_gru_is_unrolled_and_the_run_says_so(tmp_path):
    model = randomised(chain((3, 4), layers.GRU(4, name="loop")))
    _, notes, (error,) = written(model, noise(60, 3, 4), tmp_path)
    assert notes.notes[0].startswith("loop takes ops for each time step") and error < 0.05


def test_slices_of_an_int4_kernel_lower_the_arena_and_change_no_answer(tmp_path):
    stack = [layers.Conv2D(32, 3, activation="relu"), layers.Conv2D(40, 3), layers.Flatten()]
    net, x = net_of(randomised(chain((6, 6, 2), *stack, layers.Dense(50))), noise(40, 6, 6, 2))
    file = integer_file(net, tmp_path / "model.tflite", rounded(net, 4, x), nibbles=True)
    interpreter, inputs = Interpreter(), as_ports(File(file.content), x)
    arenas, answers = [], []
    for content in (file.content, *arrangements(file.content)):
        arenas.append(interpreter.least_arena(content))
        answers.append(interpreter.run(inputs)[0])
    assert op_names(File(content)).count("CONCATENATION") == 1
    assert min(arenas) < arenas[0] - 5000 and all((x == answers[0]).all() for x in answers)


def test_a_kernel_is_cut_into_more_slices_than_one_concatenation_takes(tmp_path):
    net, x = net_of(randomised(chain((3, 3, 64), layers.Conv2D(64, 3))), noise(40, 3, 3, 64))
    file = integer_file(net, tmp_path / "model.tflite", rounded(net, 4, x), nibbles=True)
    interpreter, inputs = Interpreter(), as_ports(File(file.content), x)
    answers = []
    for content in (file.content, list(arrangements(file.content))[-1]):
        interpreter.least_arena(content)
        answers.append(interpreter.run(inputs)[0])
    assert op_names(File(content)).count("CONV_2D") > 10
    np.testing.assert_array_equal(*answers)


@pytest.mark.parametrize(("count", "axis", "steps"), [(10, -1, 1), (11, 1, 2), (23, -1, 3)])
def test_a_layer_joins_more_tensors_than_one_concatenation_takes(tmp_path, count, axis, steps):
    given = keras.Input((2, 4))
    joined = layers.Concatenate(axis)([layers.Dense(3)(given) for _ in range(count)])
    file, _, (error,) = written(keras.Model(given, joined), noise(60, 2, 4), tmp_path)
    assert op_names(file).count("CONCATENATION") == steps and error < 0.05


def test_the_memory_plan_holds_a_residual_net_to_three_maps(tmp_path):
    image = keras.Input((32, 32, 3))
    x = layers.Conv2D(8, 1)(image)
    for width, stride in ((8, 1), (32, 2)):
        y = layers.Conv2D(width, 1)(layers.Conv2D(width, 1, stride, activation="relu")(x))
        x = ops.relu(y + (x if stride == 1 else layers.Conv2D(width, 1, stride)(x)))
    model = keras.Model(image, layers.GlobalMaxPooling2D()(x))
    notes = written(model, noise(20, 32, 32, 3), tmp_path)[1]
    assert 3 * 8192 < notes.figures["ram_bytes"] < 3.7 * 8192


def test_a_dense_layer_at_4_bits_has_one_scale_and_is_int4(tmp_path):
    model, options = chain((16,), layers.Dense(8)), {"weight_bits": 4, "exports": "micro"}
    result = quick(model, noise(60, 16), learner="uniform-quant", output_dir=tmp_path, **options)
    assert result.report["files"]["micro"]["kernel_types"] == {"int4": 1}
    assert len(np.unique(result.model.weights[0].numpy())) <= 16


def test_a_layer_that_it_lacks_is_named_before_the_search(tmp_path, monkeypatch):
    monkeypatch.setattr("kerf.stages.searcher.search", None)
    model = chain((5,), layers.Dense(4), layers.Dense(4, "gelu", name="soft"), layers.Dense(2))
    with pytest.raises(
        kerf.KerfError, match=r"no kernel for GELU, which is needed by soft \(Dense\)\."
    ):
        quick(model, noise(50, 5), deploy="micro", exports="micro", output_dir=tmp_path)


def test_a_free_length_is_refused(tmp_path):
    net, x = net_of(chain((None, 3), layers.Conv1D(2, 3)), noise(40, 5, 3))
    with pytest.raises(ExportError, match="needs fixed shapes"):
        write_checked(Micro(), net, tmp_path, x, Quantized(calibration=[x]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"deploy": "litert", "max_ram": 9000}, "--max_ram is for --deploy micro or ethos-u"),
        ({"deploy": "micro", "keep_latency": 0.5}, "says little of a board's"),
        ({"deploy": "micro", "activation_bits": 32}, "--activation_bits is 8 or 16"),
        ({"deploy": "micro", "activation_scales": "dynamic"}, "--deploy micro needs calibrated"),
        ({"exports": "litert,micro"}, "both write model.tflite"),
        ({"deploy": "micro", "accelerator": "ethos-u55-32"}, "needs --deploy ethos-u"),
        ({"learner": "channel-pruned,uniform-quant", "max_bytes": 9000}, "last learner"),
    ],
)
def test_flags_that_cannot_be_followed_are_refused(flags, message):
    with pytest.raises(kerf.KerfError, match=message):
        kerf.compress(**{"learner": "auto", **flags})


def test_without_the_extra_the_message_names_it(monkeypatch):
    monkeypatch.setattr(Micro, "package", ("no_such_module", "it"))
    with pytest.raises(kerf.KerfError, match=r'pip install "\.\[micro\]"'):
        kerf.compress(deploy="micro")
