"""This module builds the nets that Kerf knows by name. Each takes raw values and gives logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers

from kerf.core.data import Samples
from kerf.core.errors import KerfError
from kerf.utils.arrays import generator


def _lenet(x: Any) -> Any:
    for number, filters in enumerate((32, 64), start=1):
        size = 5 if min(x.shape[1:3]) > 12 else 3
        x = layers.Conv2D(filters, size, padding="same", activation="relu", name=f"conv{number}")(x)
        x = layers.MaxPooling2D(padding="same", name=f"pool{number}")(x)
    return layers.Dense(128, activation="relu", name="hidden")(layers.Flatten(name="flatten")(x))


def _mlp(x: Any) -> Any:
    x = layers.Flatten(name="flatten")(x)
    for number, units in enumerate((256, 128), start=1):
        x = layers.Dense(units, activation="relu", name=f"hidden{number}")(x)
    return x


def _block(
    x: Any,
    name: str,
    filters: int | None,
    size: int,
    stride: int = 1,
    cap: float | None = None,
    activate: bool = True,
) -> Any:
    """Add a convolution (depthwise without `filters`), a BatchNorm and a ReLU."""
    options = {"strides": stride, "padding": "same", "use_bias": False, "name": name}
    if filters is None:
        x = layers.DepthwiseConv2D(size, **options)(x)
    else:
        x = layers.Conv2D(filters, size, **options)(x)
    x = layers.BatchNormalization(momentum=0.9, name=f"{name}_bn")(x)
    return layers.ReLU(cap, name=f"{name}_relu")(x) if activate else x


def _resnet(x: Any, blocks: int) -> Any:
    """Add the ResNet of He et al. (2016) for small images, with projection shortcuts."""
    x = _block(x, "stem", 16, 3)
    for stage, filters in enumerate((16, 32, 64), start=1):
        for block in range(1, blocks + 1):
            name = f"stage{stage}_block{block}"
            stride = 2 if stage > 1 and block == 1 else 1
            y = _block(x, f"{name}_conv1", filters, 3, stride)
            y = _block(y, f"{name}_conv2", filters, 3, activate=False)
            if stride > 1:
                x = _block(x, f"{name}_shortcut", filters, 1, stride, activate=False)
            x = layers.ReLU(name=f"{name}_relu")(layers.Add(name=f"{name}_add")([x, y]))
    return layers.GlobalAveragePooling2D(name="pool")(x)


def _stride(x: Any, stride: int, full: int) -> int:
    """Return the stride, or 1 for small maps, so that the last ones are not a single pixel."""
    return stride if min(x.shape[1:3]) > full else 1


def _mobilenet_v1(x: Any) -> Any:
    """Add the MobileNet of Howard et al. (2017), at half width."""
    x = _block(x, "stem", 16, 3, _stride(x, 2, 16), 6.0)
    widths = (32, 64, 64, 128, 128, 256, 256, 256, 256, 256, 256, 512, 512)
    strides = (1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1)
    for number, (filters, stride) in enumerate(zip(widths, strides, strict=True), start=1):
        x = _block(x, f"block{number}_depthwise", None, 3, _stride(x, stride, 4), 6.0)
        x = _block(x, f"block{number}_pointwise", filters, 1, cap=6.0)
    return layers.GlobalAveragePooling2D(name="pool")(x)


def _mobilenet_v2(x: Any) -> Any:
    """Add the MobileNet of Sandler et al. (2018), at half width."""
    x = _block(x, "stem", 16, 3, _stride(x, 2, 16), 6.0)
    widths = (8, 16, 16, 32, 48, 80, 160)
    depths = (1, 2, 3, 4, 3, 3, 1)
    strides = (1, 2, 2, 2, 1, 2, 1)
    stages = zip(widths, depths, strides, strict=True)
    for stage, (filters, blocks, first_stride) in enumerate(stages, start=1):
        for block in range(1, blocks + 1):
            name = f"stage{stage}_block{block}"
            y = _block(x, f"{name}_expand", 6 * x.shape[-1], 1, cap=6.0) if stage > 1 else x
            stride = _stride(y, first_stride if block == 1 else 1, 4)
            y = _block(y, f"{name}_depthwise", None, 3, stride, 6.0)
            y = _block(y, f"{name}_project", filters, 1, activate=False)
            x = layers.Add(name=f"{name}_add")([x, y]) if block > 1 else y
    return layers.GlobalAveragePooling2D(name="pool")(_block(x, "head", 1280, 1, cap=6.0))


_BODIES: dict[str, Callable[[Any], Any]] = {
    "lenet": _lenet,
    "mlp": _mlp,
    "resnet20": partial(_resnet, blocks=3),
    "resnet32": partial(_resnet, blocks=5),
    "resnet56": partial(_resnet, blocks=9),
    "mobilenet-v1": _mobilenet_v1,
    "mobilenet-v2": _mobilenet_v2,
}
NAMES = tuple(_BODIES)


def build(name: str, samples: Samples, seed: int) -> Any:
    """Return an untrained classifier that fits these samples."""
    if any(column.is_text for column in samples.inputs.values()):
        raise KerfError(f"The built-in {name} takes numbers, and x_train holds text.")
    if len(samples.inputs) != 1 or len(samples.labels) != 1:
        raise KerfError(f"The built-in {name} trains on one input and one label: x_train, y_train.")
    (labels,) = samples.labels.values()
    one_hot = len(labels.shape) == 1 and labels.is_one_hot
    numbers = labels.shape in ((), (1,)) and labels.extent.low >= 0 and labels.extent.whole
    if not (one_hot or numbers):
        raise KerfError(f"The built-in {name} is a classifier, so y_train must hold class numbers.")
    # The mean of 2,048 samples errs by about 2% of their spread, which training absorbs.
    (values,) = samples.draw(2048, 0, "normalise").take(slice(None)).inputs
    values = values.astype(np.float32)
    if (name != "mlp" and values.ndim == 3) or values.ndim == 1:
        values = values[..., None]
    if name != "mlp" and values.ndim != 4:
        raise KerfError(
            f"The built-in {name} takes images, and the samples have shape {values.shape[1:]}. "
            "Use --model mlp."
        )
    axes = tuple(range(values.ndim - 1))
    variance = values.var(axes)
    inputs = keras.Input(values.shape[1:], name="features" if values.ndim < 4 else "image")
    x = layers.Normalization(
        mean=values.mean(axes).tolist(),
        variance=np.where(variance > 0, variance, 1).tolist(),
        name="normalise",
    )(inputs)
    classes = (
        labels.shape[0] if one_hot else max(int(labels.extent.high) + 1, len(labels.classes), 2)
    )
    outputs = layers.Dense(classes, name="logits")(_BODIES[name](x))
    model = keras.Model(inputs, outputs, name=name.replace("-", "_"))
    _initialise(model, seed)
    return model


def _initialise(model: Any, seed: int) -> None:
    """Apply He's initialisation from the run's seed, not from Keras's global one."""
    for index, layer in enumerate(model.layers):
        if hasattr(layer, "kernel"):
            shape = tuple(layer.kernel.shape)
            inputs = shape[:-2] if isinstance(layer, layers.DepthwiseConv2D) else shape[:-1]
            gain = 0.5 if layer.name == "logits" else 2.0
            spread = np.sqrt(gain / np.prod(inputs))
            layer.kernel.assign(generator(seed, "initialise", index).normal(0, spread, shape))
