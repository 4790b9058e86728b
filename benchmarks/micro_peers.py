"""These are MLPerf Tiny's files and the stock converter's, in TFLite Micro and in Vela.

Usage: python -m benchmarks.micro_peers WHAT FOLDER OUT_FOLDER
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Record
from kerf.cli import configure_process
from kerf.utils.arrays import Array

_REFERENCES = {
    "resnet8_cifar10.h5": "resnet8_cifar10_int8.tflite",
    "kws_dscnn": "kws_dscnn_int8.tflite",
    "mobilenet_vww.h5": None,
    "autoencoder_toycar.h5": None,
}
"""A model with no reference file at hand goes through the stock converter, as that file did."""


def _measured(content: bytes) -> Record:
    from kerf.targets.micro.interpreter import Interpreter

    return {"bytes": len(content), "ram_bytes": Interpreter().least_arena(content)}


def _stock(model: Any, samples: Array, dense_per_channel: bool) -> bytes:
    """Convert at batch 1 with int8 ports, as for any microcontroller."""
    import tensorflow as tf

    with tempfile.TemporaryDirectory() as folder:
        model.export(
            folder, input_signature=[tf.TensorSpec((1, *samples.shape[1:]))], verbose=False
        )
        converter = tf.lite.TFLiteConverter.from_saved_model(
            folder, signature_keys=["serving_default"]
        )
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([sample[None]] for sample in samples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
        converter._experimental_disable_per_channel_quantization_for_dense_layers = (
            not dense_per_channel
        )
        return bytes(converter.convert())


def reference(models: Path, out: Path) -> Record:
    from kerf.targets.ethos_u import USUAL
    from kerf.targets.ethos_u.vela import compile_for

    content = (models / "resnet8_cifar10_int8.tflite").read_bytes()
    vela = compile_for(USUAL, content)
    npu = {"flash_bytes": vela.flash, "ram_bytes": vela.sram, "cycles": vela.cycles}
    return {"files": {"micro": _measured(content), "ethos-u": npu}}


def arenas(models: Path, out: Path) -> Record:
    """An arena doesn't depend on the values, so the inputs are made up."""
    import kerf
    from kerf.nets.loading import load_model

    found = {}
    for name, file in _REFERENCES.items():
        model = load_model(models / name, {}, False)
        x = np.random.default_rng(0).random((64, *model.input_shape[1:]), np.float32)
        flags = {
            "finetune_steps": 0,
            "exports": "micro",
            "output_dir": out / name,
            "overwrite": True,
        }
        ours = kerf.compress(model, x, learner="uniform-quant", **flags).report["files"]["micro"]
        stock = _measured((models / file).read_bytes() if file else _stock(model, x[:8], False))
        found[name] = {"ram": ours["ram_bytes"], "bytes": ours["bytes"]}
        found[name] |= {"stock_ram": stock["ram_bytes"], "stock_bytes": stock["bytes"]}
    return found


def _features(recordings: Array) -> Array:
    """Return 10 cepstral coefficients for each of 49 frames, as MLPerf Tiny's keyword net takes."""
    import tensorflow as tf

    peaks = np.abs(recordings.astype(np.float32)).max(axis=1, keepdims=True)
    spectra = tf.abs(tf.signal.stft(recordings / peaks, 256, 160))
    bands = spectra @ tf.signal.linear_to_mel_weight_matrix(32, spectra.shape[-1], 8000, 20, 3800)
    logs = tf.math.log(bands + 1e-3)
    return np.asarray(tf.signal.mfccs_from_log_mel_spectrograms(logs))[..., :10, None]


def keywords(data: Path, out: Path) -> Record:
    """Train a DS-CNN of MLPerf Tiny's shape on spoken digits, and convert it."""
    import keras
    from keras import layers

    from kerf.targets.micro import Micro

    stored, order = (
        np.load(data / "spoken_digits/fsdd.npz"),
        np.random.default_rng(0).permutation(2700),
    )
    x, y = _features(stored["x_train"])[order], stored["y_train"][order]
    splits = {"x_train": x[300:], "y_train": y[300:], "x_val": x[:300], "y_val": y[:300]}
    splits |= {"x_test": _features(stored["x_test"]), "y_test": stored["y_test"]}
    np.savez(out / "data.npz", **splits)
    keras.utils.set_random_seed(0)
    stack = [keras.Input(x.shape[1:])]
    for block in range(9):
        if not block:
            stack.append(layers.Conv2D(64, (10, 4), 2, "same"))
        else:
            stack.append(
                layers.DepthwiseConv2D(3, padding="same") if block % 2 else layers.Conv2D(64, 1)
            )
        stack += [layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    head = [layers.GlobalAveragePooling2D(), layers.Dropout(0.2), layers.Dense(10, "softmax")]
    model, epochs = keras.Sequential([*stack, *head], name="keywords"), 20
    rate = keras.optimizers.schedules.CosineDecay(5e-3, epochs * (len(x) - 300) // 64)
    model.compile(
        keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    model.fit(splits["x_train"], splits["y_train"], 64, epochs, verbose=0)
    model.save(out / "model.keras")
    # One scale for the dense layer is the stock converter's smaller form, in bytes and in arena.
    (path := out / "stock.tflite").write_bytes(_stock(model, splits["x_train"][:1024], False))
    (scores,) = Micro().exporter.load(model, path)([splits["x_test"]])
    file = _measured(path.read_bytes()) | {"metric": np.mean(scores.argmax(1) == splits["y_test"])}
    as_floats = model.evaluate(splits["x_test"], splits["y_test"], verbose=0)[1]
    return {"files": {"micro": file}, "float": as_floats}


CASES: dict[str, Callable[[Path, Path], Record]] = {
    each.__name__: each for each in (reference, arenas, keywords)
}

if __name__ == "__main__":
    configure_process(verbose=False)
    folder = Path(sys.argv[3])
    (folder / "report.json").write_text(json.dumps(CASES[sys.argv[1]](Path(sys.argv[2]), folder)))
