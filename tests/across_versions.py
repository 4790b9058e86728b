"""One TensorFlow writes a SavedModel of each form, and another loads it. `.ci/oldest` runs this.

Usage: python -m tests.across_versions write|load FOLDER
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from kerf.targets.serving.session import restored
from tests.c_loader import Served
from tests.helpers import chain, noise, randomised
from tests.targets.exporting import net_of, rounded, serve


def convolutional():
    stack = [layers.Conv2D(128, 3), layers.BatchNormalization(), layers.DepthwiseConv2D(2)]
    model = chain((4, 4, 128), *stack, layers.Flatten(), layers.Dense(64, "gelu"))
    kernel = model.layers[-1].kernel  # It is sparse in blocks.
    kernel.assign(kernel * np.repeat(noise(8, 64) > 1, 16, axis=0))
    return randomised(model), noise(40, 4, 4, 128)


def textual():
    x = layers.StringLookup(vocabulary=["a", "b"])(words := keras.Input((3,), dtype="string"))
    x = layers.Conv1D(8, 1, groups=2)(layers.Embedding(3, 8)(x))
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 4)(x, x))
    return keras.Model(words, layers.LSTM(4)(x)), np.array([list("abc"), list("bba")] * 20)


CASES = {
    "sparse": (convolutional, None, "portable"),
    "3-bit": (convolutional, 3, "portable"),
    "low-memory": (convolutional, 4, "low-memory"),
    "x86": (convolutional, 8, "x86"),
    "litert": (convolutional, 8, "litert"),
    "text": (textual, 8, "portable"),
}


def write(folder):
    for name, (make, bits, form) in CASES.items():
        net, x = net_of(*make())
        predict = serve(net, x, folder / name, bits and rounded(net, bits, x), form)[0]
        given = x[0].astype("S") if x[0].dtype == object else x[0]
        np.savez(folder / name / "answers.npz", x=given, y=predict(x)[0])


def load(folder):
    for name, (_, _, form) in CASES.items():
        version, answers = folder / name / "serving/1", np.load(folder / name / "answers.npz")
        signature = Served(version).signature
        (got,) = restored(version, [*signature.inputs], [*signature.outputs], None)([answers["x"]])
        if form == "litert":  # A server has TensorFlow's own interpreter.
            runner = tf.lite.Interpreter(str(version / "model.tflite")).get_signature_runner()
            (got,) = runner(**dict.fromkeys(signature.inputs, answers["x"])).values()
        rounds = form in ("x86", "litert")
        np.testing.assert_allclose(got, answers["y"], atol=0.03 if rounds else 1e-4, err_msg=name)
        print(f"TensorFlow {tf.__version__} serves {name}.")


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    {"write": write, "load": load}[sys.argv[1]](Path(sys.argv[2]))
