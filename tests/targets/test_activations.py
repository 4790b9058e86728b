"""A file with integer activations answers as its model does, on rare and on extreme inputs too."""

import re

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from keras import layers, ops

from kerf.core.errors import MismatchError
from kerf.core.ranges import is_bounded
from kerf.targets.checking import write_checked
from kerf.targets.litert import LiteRT
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.micro import Micro
from tests.helpers import chain, chain_for, noise, quick, randomised

RANDOM = np.random.default_rng


def pixels(*shape):
    return (RANDOM(0).integers(256, size=shape) / 255).astype(np.float32)


def shipped(model, x, folder, target=None, **flags):
    """Return the loaded file, the compressed model's own function, and the file's figures."""
    run = chain_for(model, {"x_train": x}, learner="uniform-quant", **flags)
    result = run.run().compressed
    inputs = run.job.data.validation.take(slice(8)).inputs
    quantized = result.quantized(run.job)
    predict, _, notes = write_checked(target or LiteRT(), result.net, folder, inputs, quantized)
    return predict, result.net.predict, notes.figures


def worst_channel(predict, reference, x):
    """Return the largest of the outputs' channels' errors, each as a share of its spread."""
    pairs = zip(predict([x]), reference([x]), strict=True)
    rows = [(got - y, y) for got, y in pairs]
    axes = [tuple(range(y.ndim - 1)) for _, y in rows]
    return max(
        (np.sqrt((e**2).mean(a)) / y.std(a)).max() for (e, y), a in zip(rows, axes, strict=True)
    )


def long_tail():
    x = noise(1500, 4)
    x[:, 0] = RANDOM(1).lognormal(size=len(x))
    return randomised(chain((4,), layers.Dense(16, "relu"), layers.Dense(1))), x


@pytest.mark.parametrize("last", ["linear", "softmax"])
def test_a_table_is_never_clipped(last, tmp_path):
    hidden = (layers.Dense(width, "relu") for width in (256, 256))
    model, x = randomised(chain((4,), *hidden, layers.Dense(2, last))), long_tail()[1]
    predict, reference, figures = shipped(model, x, tmp_path)
    beyond = 3 * x[np.argsort(-x[:, 0])[:20]]
    assert worst_channel(predict, reference, beyond) < 0.03 and not figures["port_ranges"]
    if last == "softmax":  # Class scores can afford the wide layer's rounding.
        assert figures["activations"] == {"float32": 2, "dynamic": 1}


def test_an_image_classifier_is_integer_up_to_its_last_layer(convnet, digits, tmp_path):
    predict, reference, figures = shipped(convnet, digits[0], tmp_path)
    assert figures["activations"] == {"int8": 3, "float32": 1}
    (port,) = figures["port_ranges"]
    assert (port["side"], port["low"], port["high"]) == ("input", 0, pytest.approx(digits[0].max()))
    # An int8 softmax would make the small probabilities all zero, and lose their order.
    (got,), (wanted,) = predict([digits[0]]), reference([digits[0]])
    assert np.corrcoef(np.log(got).ravel(), np.log(wanted).ravel())[0, 1] > 0.999


def test_boxes_in_pixels_do_not_drown_their_scores(tmp_path):
    image = keras.Input((8, 8, 3))
    x = layers.Conv2D(16, 3, activation="relu")(image)
    boxes = ops.sigmoid(layers.Conv2D(4, 3)(x)) * 32 + 32 * np.indices((4, 4), "float32")[0]
    scores = layers.Conv2D(2, 3, activation="sigmoid")(x)
    model = randomised(keras.Model(image, ops.concatenate([boxes, scores], -1)))
    predict, reference, figures = shipped(model, x := pixels(300, 8, 8, 3), tmp_path)
    assert worst_channel(predict, reference, x) < 0.03 and figures["activations"]["int8"] == 1


def uneven_channels():
    image = keras.Input((8, 8, 3))
    sizes = np.float32([1, 1, 1, 1, 300, 300, 300, 300])
    x = layers.Conv2D(8, 3, activation="relu")(image)
    x = layers.Conv2D(8, 1, activation="relu", name="uneven")(x)
    for index in range(3):
        x = layers.Conv2D(8, 2, activation="relu", name=f"after{index}")(x)
    model = randomised(keras.Model(image, layers.Dense(4, "softmax")(layers.Flatten()(x))))
    uneven, after = model.get_layer("uneven"), model.get_layer("after0")
    uneven.set_weights([w * sizes for w in uneven.get_weights()])
    after.kernel.assign(20 * after.kernel / sizes[:, None])
    return model


def test_only_the_tensors_at_which_error_enters_lose_their_integers(tmp_path):
    model, flags = uneven_channels(), {"skip_layers": "after0"}
    predict, reference, figures = shipped(model, x := pixels(400, 8, 8, 3), tmp_path, **flags)
    assert np.abs(predict([x])[0] - reference([x])[0]).mean() < 0.01
    assert any("costs too much" in item["reason"] for item in figures["float_ops"])
    assert figures["activations"]["int8"] == 3


@pytest.mark.parametrize("target", ["litert", "micro"])
def test_demanded_integers_cover_all_of_the_training_data(target, tmp_path):
    model, x = long_tail()
    flags = {"integer_io": True, "exports": target} if target == "litert" else {"deploy": target}
    largest = np.argsort(-x[:, 0])
    data = {"x_train": x[largest[1::2]], "x_val": x[largest[::2]], "x_test": 0.8 * x[:200]}
    result = quick(model, data, learner="uniform-quant", output_dir=tmp_path, **flags)
    given, made = result.report["files"][target]["port_ranges"]
    for port, values in ((given, x), (made, np.asarray(result.model(x)))):
        assert port["low"] <= values.min() and values.max() <= port["high"] < 2.3 * np.ptp(values)


def rare_large_amounts():
    x = noise(600, 4)
    x[::150, 0] = 1000
    model = chain((4,), *(layers.Dense(8, "tanh") for _ in range(3)), layers.Dense(3, "softmax"))
    model = randomised(model)
    model.layers[-1].kernel.assign(8 * model.layers[-1].kernel)
    return model, x


def test_a_microcontroller_gets_16_bits_as_far_as_it_needs_them(tmp_path):
    model, x = rare_large_amounts()
    predict, reference, figures = shipped(model, x, tmp_path, Micro(), deploy="micro")
    assert figures["activations"].keys() == {"int16", "int8"}
    assert np.mean(predict([x])[0].argmax(1) == reference([x])[0].argmax(1)) > 0.97


def test_a_right_file_is_written_although_plain_rounding_ruins_the_original(tmp_path):
    model, x = randomised(chain((16,), layers.Dense(4))), noise(300, 16)
    kernel = model.layers[-1].kernel.numpy()
    x[:, 0], kernel[0] = 0, 100  # An input that is never on stretches the layer's one scale.
    model.layers[-1].kernel.assign(kernel)
    result = quick(model, x, learner="uniform-quant", deploy="micro", output_dir=tmp_path)
    file = result.report["files"]["micro"]
    assert file["bytes"] == (tmp_path / "model.tflite").stat().st_size and file["bytes_before"]


def test_integer_ports_that_cannot_hold_the_inputs_are_a_mismatch(tmp_path):
    target = LiteRT(LiteRT.Options(integer_io=True))
    with pytest.raises(MismatchError, match="--activation_bits"):
        shipped(*rare_large_amounts(), tmp_path, target, integer_io=True)


@pytest.mark.parametrize("scales", ["by-model", "dynamic"])
def test_no_dynamic_layer_has_the_4_bit_form_that_older_runtimes_misread(scales, tmp_path):
    widths = (256, 200, 256, 3)
    model = randomised(chain((128,), *(layers.Dense(width, "relu") for width in widths)))
    flags = {"weight_bits": 4, "activation_scales": scales}
    _, reference, figures = shipped(model, x := noise(300, 128), tmp_path, **flags)
    file = File(content := (tmp_path / "model.tflite").read_bytes())
    (graph,) = file.model.subgraphs
    products = [op for op in graph.operators if file.name(op) == "FULLY_CONNECTED"]
    narrow = [t for op in products if (t := graph.tensors[op.inputs[1]]).type == Type.INT4]
    assert len(narrow) == 3 and all(tensor.quantization.details for tensor in narrow)
    assert figures["kernel_types"] == {"int4": 4}
    builtin = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    runner = Interpreter(
        model_content=content, experimental_op_resolver_type=builtin
    ).get_signature_runner()
    (got,) = runner(**dict.fromkeys(runner.get_input_details(), x)).values()
    assert np.linalg.norm(got - reference([x])[0]) < 0.03 * np.linalg.norm(got)


@pytest.mark.parametrize("learner", ["full-prec", "uniform-quant"])
def test_ports_are_in_the_models_order(learner, tmp_path):
    names = ("zeta", "alpha", "mid")
    inputs = [keras.Input((size,), name=name) for size, name in enumerate(names, 2)]
    joined, heads = layers.Concatenate()(inputs), ("score", "box", "zone", "age")
    outputs = [layers.Dense(size, name=name)(joined) for size, name in enumerate(heads, 1)]
    data = {"x_train": {name: noise(60, size) for size, name in enumerate(names, 2)}}
    quick(
        keras.Model(inputs, outputs), data, learner=learner, exports="litert", output_dir=tmp_path
    )
    interpreter = Interpreter(str(tmp_path / "model.tflite"))
    assert [port["shape"][1] for port in interpreter.get_input_details()] == [2, 3, 4]
    assert [port["shape"][1] for port in interpreter.get_output_details()] == [1, 2, 3, 4]
    (signature,) = File((tmp_path / "model.tflite").read_bytes()).model.signatureDefs
    assert [x.name.decode() for x in (*signature.inputs, *signature.outputs)] == [*names, *heads]


@pytest.mark.parametrize("asked", [False, True])
def test_the_test_vector_is_a_row_of_the_data_only_if_asked_for(asked, tmp_path):
    target, x = Micro(Micro.Options(include_samples=asked)), noise(100, 12)
    model = randomised(chain((12,), layers.Dense(3)))
    (port, _) = shipped(model, x, tmp_path, target, deploy="micro")[2]["port_ranges"]
    text = (tmp_path / "micro" / "test_vector.c").read_text()
    levels = np.array(re.findall(r"-?\d+", re.search(r"\{(.*?)\}", text, re.S)[1]), float)
    vector = port["low"] + (levels + 128) * (port["high"] - port["low"]) / 255
    assert (np.abs(x - vector).max(axis=1).min() < 0.05) == asked


def test_images_are_bounded_and_tables_and_signals_are_not():
    photos, signals = pixels(40, 12, 12, 3), noise(40, 30, 2)
    bounded = [
        photos,
        255 * photos,
        (photos - np.float32([0.5, 0.4, 0.4])) / 0.2,
        signals.clip(-1, 1),
    ]
    windows = np.lib.stride_tricks.sliding_window_view(noise(60), 30)[..., None]
    one_flag = np.stack([signals[..., 0] / 100 + 0.5, signals[..., 1] > 0], axis=-1)
    unbounded = [np.abs(noise(40, 6)).clip(0, 1), signals, noise(40, 8, 8, 3), one_flag, windows]
    assert [is_bounded([x[:20], x[20:]]) for x in bounded] == [True] * 4
    assert [is_bounded([x[:20], x[20:]]) for x in unbounded] == [False] * 5


def test_training_imitates_only_the_rounding_that_the_file_will_do(convnet, digits):
    def trained_ranges(model, x, **flags):
        run = chain_for(model, {"x_train": x}, learner="uniform-quant", finetune_steps=1, **flags)
        return len(run.prepare(*run.plan(run.first), 1).prepared.ranges)

    assert trained_ranges(convnet, digits[0]) == 4
    assert trained_ranges(uneven_channels(), pixels(100, 8, 8, 3), skip_layers="after0") == 0


def test_a_layer_whose_dynamic_rounding_costs_too_much_is_float(tmp_path):
    sizes = np.float32([1000] * 32 + [1] * 32)
    stack = (layers.Dense(64, name="uneven"), layers.Dense(64, name="after"), layers.Dense(8))
    model = randomised(chain((64,), *stack))
    stack[0].set_weights([w * sizes for w in stack[0].get_weights()])
    stack[1].kernel.assign(stack[1].kernel * (sizes == 1)[:, None])
    predict, reference, figures = shipped(
        model, x := noise(300, 64), tmp_path, activation_scales="dynamic"
    )
    assert figures["activations"].keys() == {"dynamic", "float32"}
    assert worst_channel(predict, reference, x) < 0.02
