"""Plain `fit` on one device and on two. They must be set up before TensorFlow's first op.

Usage: python -m tests.recovery.mirrored_driver INPUTS
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import kerf
from tests.helpers import chain, zero_share


def trained(model, data, strategy, **settings):
    with strategy.scope():
        prepared = kerf.prepare(model, data, search="uniform", quiet=True, **settings)
        history = prepared.fit(*data, 64, epochs=3, shuffle=False, verbose=0).history
    return history["loss"], kerf.finalize(prepared, data).model


def main(inputs):
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    data = tuple(each[:1280] for each in np.load(Path(inputs) / "data.npz").values())
    keras.utils.set_random_seed(0)
    stack = (keras.layers.Conv2D(8, 3, activation="relu"), keras.layers.Flatten())
    model = chain((8, 8, 1), *stack, keras.layers.Dense(10, "softmax"))
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    model.fit(*data, epochs=3, verbose=0)
    results, two = [], tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for settings in ({"sparsity_schedule": "one-shot"}, {"learner": "weight-sparse,uniform-quant"}):
        alone = trained(model, data, tf.distribute.get_strategy(), sparsity=0.9, **settings)[0]
        losses, result = trained(model, data, two, sparsity=0.9, **settings)
        results.append((alone, losses, float(zero_share(result))))
    gradual = trained(
        keras.models.load_model(Path(inputs) / "model.keras"),
        data,
        two,
        sparsity=0.9,
        sparsity_schedule="polynomial",
    )
    assert zero_share(gradual[1]) >= 0.9
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
