"""Small nets of other kinds than a plain convnet, with random weights."""

import keras
from keras import layers


def _unet(width):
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


def _conv1d(width):
    signal = layers.Input((8 * width, 6))
    x = layers.Conv1D(2 * width, 5, padding="causal")(signal)
    for rate in (1, 2, 4):
        y = layers.Conv1D(2 * width, 3, padding="causal", dilation_rate=rate)(x)
        x = x + layers.Conv1D(2 * width, 1)(layers.ReLU()(layers.BatchNormalization()(y)))
    return signal, layers.Dense(5)(layers.GlobalAveragePooling1D()(x))


def _vit(width):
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


def build(name, width=8):
    keras.utils.set_random_seed(0)
    return keras.Model(*{"U-Net": _unet, "Conv1D": _conv1d, "ViT": _vit}[name](width))
