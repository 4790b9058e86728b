import keras
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import kerf
from kerf.targets.checking import write_checked
from kerf.targets.litert import LiteRT
from tests.helpers import chain, chain_for, noise, quick, randomised, same_weights

TYPES = schema.TensorType


def compressed(model, data, learner="uniform-quant", **settings):
    run = chain_for(model, data, **{"learner": learner, "weight_bits": 4, **settings})
    return run.job, run.run().compressed


def exported(job, result, folder):
    """The file's figures, and its outputs' relative distance from the model's."""
    inputs = job.data.test.take(slice(None)).inputs
    predict, _, written = write_checked(LiteRT(), result.net, folder, inputs, result.quantized(job))
    pairs = zip(predict(inputs), result.net.predict(inputs), strict=True)
    return written.figures, max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)


def unpacked(model, tensor):
    data = model.buffers[tensor.buffer].data.view(np.int8)
    assert tensor.type == TYPES.INT4 and len(data) == (np.prod(tensor.shape) + 1) // 2
    return np.stack([(data << 4) >> 4, data >> 4], axis=1).ravel()[: np.prod(tensor.shape)]


def test_the_integers_and_scales_that_were_trained_are_those_that_ship(convnet, digits, tmp_path):
    job, result = compressed(convnet, digits, finetune_steps=40, weight_bits=2, activation_bits=8)
    figures, error = exported(job, result, tmp_path)
    assert error < 0.03 and (figures["kernel_types"], figures["float_ops"]) == ({"int4": 4}, [])
    assert figures["oldest_runtime"] == "TensorFlow Lite 2.19, or LiteRT 1.1"
    model = schema.ModelT.InitFromPackedBuf((tmp_path / "model.tflite").read_bytes(), 0)
    (graph,), trained = model.subgraphs, result.quantized(job)
    floats = [index for index, tensor in enumerate(graph.tensors) if tensor.type == TYPES.FLOAT32]
    assert floats == [*graph.inputs, *graph.outputs]
    kernels = [tensor for tensor in graph.tensors if tensor.type == TYPES.INT4]
    for tensor, form in zip(kernels, trained.weights.values(), strict=True):
        values = form.values.reshape(-1, form.scales.size).T
        np.testing.assert_array_equal(unpacked(model, tensor), values.ravel())
        np.testing.assert_array_equal(tensor.quantization.scale, form.scales.ravel())
    scales = {t.quantization.scale[0] for t in graph.tensors if t.type == TYPES.INT8}
    assert len(trained.ranges) == 4
    assert {np.float32((high - low) / 255) for low, high in trained.ranges.values()} <= scales


def test_a_run_writes_every_file_and_each_holds_integers(convnet, digits, tmp_path):
    options = {"learner": "uniform-quant", "weight_bits": 4, "integer_io": True}
    options |= {"exports": "keras,litert,packed,serving"}
    result = quick(convnet, digits, output_dir=tmp_path, **options)
    files = result.report["files"]
    assert not any("MATCH" in warning for warning in result.report["warnings"])
    assert files["litert"]["latency_ms_at_8_bits"] > 0
    assert same_weights(kerf.load(tmp_path), keras.saving.load_model(tmp_path / "model.keras"))
    assert files["serving"]["bytes"] < 0.45 * files["serving"]["bytes_before"]
    assert files["serving"]["load_ms"] > 0
    assert files["serving"]["largest_output_error"] < 1e-5

    runner = Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()
    scale, zero = runner.get_input_details()["image"]["quantization"]
    (output,) = runner(image=(np.rint(digits[0] / scale) + zero).astype(np.int8)).values()
    assert output.dtype == np.int8
    assert np.mean(output.argmax(1) == np.argmax(result.model(digits[0]), 1)) > 0.99


def two_streams():
    image, signal = keras.Input((8, 8, 3), name="z_image"), keras.Input((12, 3), name="a_signal")
    x = layers.Conv2D(5, 3, 2, "same", activation="relu6")(layers.Rescaling(0.01)(image))
    y = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, activation="hard_swish")(x)
    y = y * layers.Dense(10, "sigmoid")(layers.AveragePooling2D(4)(y))
    x = layers.Conv2DTranspose(4, 2, 2)(layers.Concatenate()([x, layers.LeakyReLU()(y)]))
    x = layers.SeparableConv2D(3, 3)(layers.AveragePooling2D(2)(layers.ZeroPadding2D()(x)))
    s = layers.Conv1D(7, 3, padding="causal", dilation_rate=2, activation="tanh")(signal)
    s = layers.Dense(3, name="score")(layers.GlobalMaxPooling1D()(s))
    model = randomised(keras.Model([image, signal], [x, s]))
    return model, [100 * noise(200, 8, 8, 3), noise(200, 12, 3)]


def transformer():
    tokens = keras.Input((6,), dtype="int32")
    x = layers.Embedding(30, 16, keras.initializers.RandomNormal(0, 1))(tokens)
    y = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(2, 8)(y, y, use_causal_mask=True)
    x = layers.GRU(8)(layers.Dense(16, "gelu")(x))
    model = randomised(keras.Model(tokens, layers.Dense(3)(x)))
    return model, np.random.default_rng(0).integers(30, size=(300, 6))


def test_two_named_inputs_and_the_common_ops_are_all_integer(tmp_path):
    model, inputs = two_streams()
    data = {"x_train": dict(zip(("z_image", "a_signal"), inputs, strict=True))}
    figures, error = exported(*compressed(model, data, activation_bits=8), tmp_path)
    # The two dense layers are so small that 8 bits, which older runtimes load, cost nothing.
    assert (figures["kernel_types"], figures["float_ops"]) == ({"int4": 5, "int8": 3}, [])
    assert error < 0.05 and figures["oldest_runtime"] == "TensorFlow Lite 2.11, or LiteRT 1.0"


def test_ops_that_stay_float_are_reported_and_their_weights_are_still_integers(tmp_path):
    figures, error = exported(*compressed(*transformer(), activation_bits=8), tmp_path)
    reasons = {item["op"]: item["reason"] for item in figures["float_ops"]}
    assert "too coarse" in reasons["RSQRT"] and "FULLY_CONNECTED" not in reasons
    assert figures["kernel_types"] == {"int4": 1, "int8": 8}
    assert error < 0.05


def test_with_float_activations_the_file_computes_what_the_model_does(tmp_path):
    model = chain((4, 4, 4, 2), layers.Conv3D(5, 2), layers.Flatten(), layers.Dense(3))
    job, result = compressed(model, noise(64, 4, 4, 4, 2), activation_bits=32)
    figures, error = exported(job, result, tmp_path)
    assert figures["kernel_types"] == {"int4": 2} and error < 1e-5


def test_a_codebook_behind_a_batch_norm_ships_as_int8(convnet, digits, tmp_path):
    made = compressed(convnet, digits, "non-uniform-quant", activation_bits=8)
    figures, error = exported(*made, tmp_path)
    assert (figures["kernel_types"], figures["float_ops"]) == ({"int8": 4}, []) and error < 0.03


def test_small_features_and_dead_channels_survive(tmp_path):
    x = noise(300, 4) * np.float32([1e4, 1, 1e-2, 30])
    norm = layers.Normalization(mean=[0] * 4, variance=x.var(0).tolist())
    model = randomised(chain((4,), norm, layers.Dense(8, "relu"), layers.Dense(3)))
    model.layers[1].kernel.assign(model.layers[1].kernel * ([1e-12] * 4 + [1] * 4))
    figures, error = exported(*compressed(model, x, weight_bits=8, activation_bits=8), tmp_path)
    assert "costs too much" in figures["float_ops"][0]["reason"] and error < 0.03
    assert figures["activations"] == {"int8": 2}


def test_flatten_reads_no_shape_at_run_time(tmp_path):
    model, x = chain((4, 4, 2), layers.Conv2D(2, 3), layers.Flatten()), noise(40, 4, 4, 2)
    quick(model, x, learner="full-prec", exports="litert", output_dir=tmp_path)
    file = schema.ModelT.InitFromPackedBuf((tmp_path / "model.tflite").read_bytes(), 0)
    codes = {code.builtinCode for code in file.operatorCodes}
    assert codes == {schema.BuiltinOperator.CONV_2D, schema.BuiltinOperator.RESHAPE}
