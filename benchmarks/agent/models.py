"""The agent learns on these small nets. No benchmark uses any of them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from kerf.data_sources.builtin import load_builtin

_STEPS, _BATCH = 900, 64
_TRAIN, _VALIDATION = 20_000, 1_500


def _block(x: Any, width: int, size: int = 3, stride: int = 1, relu: bool = True) -> Any:
    x = layers.Conv2D(width, size, stride, "same", use_bias=False)(x)
    x = layers.BatchNormalization(momentum=0.9)(x)
    return layers.ReLU()(x) if relu else x


def _plain(x: Any) -> Any:
    for width, stride in ((16, 1), (24, 2), (24, 1), (40, 2), (40, 1)):
        x = _block(x, width, stride=stride)
    return layers.Dense(48, "relu")(layers.GlobalAveragePooling2D()(x))


def _residual(x: Any) -> Any:
    for width, blocks in ((16, 1), (32, 2)):
        x = _block(x, width, stride=2)
        for _ in range(blocks):
            x = layers.ReLU()(layers.Add()([x, _block(_block(x, width), width, relu=False)]))
    return layers.GlobalAveragePooling2D()(x)


def _separable(x: Any) -> Any:
    x = _block(x, 24, stride=2)
    for width, stride in ((32, 1), (48, 2), (48, 1), (64, 1)):
        x = layers.DepthwiseConv2D(3, stride, "same", use_bias=False)(x)
        x = _block(layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x)), width, 1)
    return layers.GlobalAveragePooling2D()(x)


def _perceptron(x: Any) -> Any:
    x = layers.Flatten()(x)
    for width in (96, 64, 64, 48):
        x = layers.Dense(width, "relu")(x)
    return x


def _transformer(x: Any) -> Any:
    x = layers.Conv2D(32, 4, 4)(x)
    x = layers.Reshape((-1, 32))(x + layers.DepthwiseConv2D(3, padding="same")(x))
    for _ in range(2):
        y = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 8)(y, y)
        x = x + layers.Dense(32)(layers.Dense(64, "gelu")(layers.LayerNormalization()(x)))
    return layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))


def _sequence(x: Any) -> Any:
    """This reads an image as a signal, one row after another."""
    x = layers.Conv1D(32, 3, padding="same")(layers.Reshape((x.shape[1], -1))(x))
    for _ in range(3):
        y = layers.Conv1D(40, 3, padding="same", activation="relu")(x)
        x = layers.BatchNormalization(momentum=0.9)(x + layers.Conv1D(32, 1)(y))
    return layers.Dense(32, "relu")(layers.Flatten()(layers.MaxPooling1D(4)(x)))


MODELS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "plain": (_plain, "cifar10"),
    "residual": (_residual, "cifar10"),
    "separable": (_separable, "cifar10"),
    "perceptron": (_perceptron, "fashion-mnist"),
    "transformer": (_transformer, "fashion-mnist"),
    "sequence": (_sequence, "fashion-mnist"),
}


def _halved(dataset: str, cifar10: Path) -> tuple[Any, Any]:
    """Return training images of 16 by 16 pixels, and their labels."""
    if dataset == "cifar10":
        x, y = (np.load(cifar10)[key][: _TRAIN + _VALIDATION] for key in ("x_train", "y_train"))
    else:
        columns: Any = load_builtin(dataset, None)
        x, y = (
            columns[key].read(np.arange(_TRAIN + _VALIDATION)) for key in ("x_train", "y_train")
        )
    images = keras.ops.image.resize(x.astype(np.float32), (16, 16), antialias=True)
    return np.asarray(images) / 64 - 2, y.ravel()


def train(name: str, cifar10: Path, folder: Path) -> None:
    """Write model.keras and data.npz."""
    build, dataset = MODELS[name]
    keras.utils.set_random_seed(0)
    x, y = _halved(dataset, cifar10)
    image = keras.Input(x.shape[1:])
    model = keras.Model(image, layers.Dense(10)(build(image)))
    rate = keras.optimizers.schedules.CosineDecay(5e-3, _STEPS)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss)
    model.fit(x[:_TRAIN], y[:_TRAIN], _BATCH, epochs=round(_STEPS * _BATCH / _TRAIN), verbose=0)
    splits = {"train": slice(4_000), "val": slice(_TRAIN, -100), "test": slice(-100, None)}
    arrays: Any = {
        f"{s}_{k}": a[rows] for k, rows in splits.items() for s, a in (("x", x), ("y", y))
    }
    np.savez(folder / "data.npz", **arrays)
    keras.Model(model.input, model.output).save(folder / "model.keras")
