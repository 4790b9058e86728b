"""These are the architectures of the coverage table, with random weights.

Usage: python -m benchmarks.zoo NAME OUT_FOLDER, which cuts one to 70% of its FLOPs.
"""

import sys
from typing import Any

import numpy as np

APPLICATIONS = {
    "ResNet50": 224,
    "MobileNet": 96,
    "MobileNetV2": 96,
    "MobileNetV3Small": 96,
    "EfficientNetB0": 96,
    "EfficientNetV2B0": 96,
    "ConvNeXtTiny": 64,
    "DenseNet121": 64,
    "InceptionV3": 96,
    "InceptionResNetV2": 96,
    "NASNetMobile": 64,
    "ResNet50V2": 64,
    "VGG16": 32,
    "Xception": 96,
}
"""This has one member of each family in keras.applications, and the side of its images."""


def _unet(layers: Any, width: int) -> tuple[Any, Any]:
    image = x = layers.Input((2 * width, 2 * width, 3))
    skips = []
    for factor in (1, 2, 4):
        x = layers.Conv2D(factor * width, 3, padding="same", activation="relu")(x)
        skips.append(x)
        x = layers.MaxPooling2D()(x)
    for skip in reversed(skips):
        x = layers.Concatenate()([layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x), skip])
        x = layers.Conv2D(skip.shape[-1], 3, padding="same", activation="relu")(x)
    return image, layers.Conv2D(3, 1, activation="softmax")(x)


def _conv1d(layers: Any, width: int) -> tuple[Any, Any]:
    signal = layers.Input((8 * width, 6))
    x = layers.Conv1D(2 * width, 5, padding="causal")(signal)
    for rate in (1, 2, 4):
        y = layers.Conv1D(2 * width, 3, padding="causal", dilation_rate=rate)(x)
        x = x + layers.Conv1D(2 * width, 1)(layers.ReLU()(layers.BatchNormalization()(y)))
    return signal, layers.Dense(5)(layers.GlobalAveragePooling1D()(x))


def _vit(layers: Any, width: int) -> tuple[Any, Any]:
    image = layers.Input((2 * width, 2 * width, 3))
    x = layers.Conv2D(4 * width, 4, 4)(image)
    # A depthwise convolution encodes the positions (Chu et al., 2021).
    x = layers.Reshape((-1, 4 * width))(x + layers.DepthwiseConv2D(3, padding="same")(x))
    for _ in range(width // 4):
        y = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, width)(y, y)
        y = layers.Dense(8 * width, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(4 * width)(y)
    return image, layers.Dense(10)(layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x)))


OTHERS = {"U-Net": _unet, "Conv1D": _conv1d, "ViT": _vit}


def build(name: str, small: bool = False) -> Any:
    import keras

    keras.utils.set_random_seed(0)
    if name in OTHERS:
        return keras.Model(*OTHERS[name](keras.layers, 8 if small else 16))
    side = APPLICATIONS[name]
    return getattr(keras.applications, name)(weights=None, input_shape=(side, side, 3))


def main(name: str, out: str) -> None:
    from kerf.cli import configure_process

    configure_process(verbose=False)
    import keras

    import kerf

    model = build(name)
    x = np.random.default_rng(0).integers(256, size=(160, *model.input_shape[1:]), dtype=np.uint8)
    # With the statistics that BatchNorm starts from, a deep random net's signal dies or explodes.
    norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0
    model(x[:8].astype(np.float32), training=True)
    kerf.compress(
        model,
        x,
        learner="channel-pruned",
        keep_flops=0.7,
        finetune_steps=0,
        search="uniform",
        exports="keras,litert",
        output_dir=out,
        overwrite=True,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
