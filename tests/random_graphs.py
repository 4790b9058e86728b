"""Seeded random Keras graphs that mix every construct whose channels Kerf follows."""

import keras
import numpy as np
from keras import layers, ops


def random_model(seed):
    keras.utils.set_random_seed(seed)
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3

    def kind(stem, suffix=""):
        return getattr(layers, f"{stem}{rank}D{suffix}")

    def conv(width, **options):
        return kind("Conv")(int(width), int(rng.choice([1, 2])), padding="same", **options)

    def residual(x):
        return layers.Add()([x, conv(x.shape[-1])(conv(6, activation="relu")(x))])

    def concatenated(x):
        return layers.Concatenate()([conv(4)(x), x, ops.tanh(x)])

    def halves(x):
        first, second = ops.split(conv(8)(x), 2, axis=-1)
        return ops.concatenate([first * ops.sigmoid(second), conv(3)(second)], axis=-1)

    def sliced(x):
        y = conv(9)(x)
        return conv(5)(y[..., 1:6]) + y[..., -5:] * 0.5

    def squeeze_and_excite(x):
        gate = layers.Dense(4, "relu")(kind("GlobalAveragePooling")()(x))
        gate = layers.Reshape((*[1] * rank, x.shape[-1]))(
            layers.Dense(x.shape[-1], "sigmoid")(gate)
        )
        return layers.Multiply()([x, gate])

    def depthwise(x):
        if rank == 3:
            return conv(2 * x.shape[-1], groups=x.shape[-1])(x)
        return kind("DepthwiseConv")(2, padding="same", depth_multiplier=2)(x)

    def separable(x):
        return kind("SeparableConv")(6, 2, padding="same", depth_multiplier=2)(x) if rank < 3 else x

    def grouped(x):
        return conv(6, groups=2)(conv(8)(x))

    def down_and_up(x):
        return kind("Conv", "Transpose")(6, 2, strides=2)(kind("MaxPooling")(2)(x))

    def normalised(x):
        norms = [
            layers.BatchNormalization(),
            layers.LayerNormalization(),
            layers.UnitNormalization(),
        ]
        norms += [layers.GroupNormalization(2), layers.GroupNormalization(-1)]
        norms += [layers.LayerNormalization(axis=[1, -1]), layers.RMSNormalization()]
        y = conv(8)(x)
        return layers.Add()([norms[i](y) for i in rng.permutation(len(norms))[:4]])

    def prelu(x):
        return layers.PReLU(shared_axes=[1] if rng.random() < 0.5 else None)(conv(6)(x))

    def shared(x):
        layer = conv(6)
        return ops.concatenate([layer(conv(5)(x)), layer(conv(5)(x))], axis=-1)

    def nested(x):
        given = keras.Input((*x.shape[1:-1], 6))
        inner = keras.Sequential([conv(7), layers.BatchNormalization(), layers.ReLU(), conv(6)])
        block = keras.Model(given, inner(given) + given)
        return block(block(conv(6)(x)))

    def shuffled(x):
        y = ops.reshape(conv(8)(x), (-1, *x.shape[1:-1], 2, 4))
        return ops.reshape(ops.swapaxes(y, -1, -2), (-1, *x.shape[1:-1], 8))

    def attention(x):
        tokens = layers.Reshape((-1, 8))(conv(8)(x))
        mixed = layers.MultiHeadAttention(3, 2)(tokens, tokens)
        mixed = layers.GroupQueryAttention(2, 6, 3)(mixed, tokens)
        return layers.Reshape((*x.shape[1:-1], 8))(layers.LayerNormalization()(tokens + mixed))

    def unknown(x):
        return conv(6)(ops.cumsum(conv(4)(x), axis=-1))

    blocks = [
        residual,
        concatenated,
        halves,
        sliced,
        squeeze_and_excite,
        depthwise,
        separable,
        grouped,
    ]
    blocks += [down_and_up, normalised, prelu, shared, nested, shuffled, attention, unknown]
    signal, extra = keras.Input((*[4] * rank, 3), name="signal"), keras.Input((5,), name="extra")
    x = conv(8)(signal)
    # The first block goes round the list, so that a run of seeds covers every one.
    for index in (seed % len(blocks), *rng.integers(len(blocks), size=3)):
        x = blocks[index](x)
    features = layers.Concatenate()([layers.Flatten()(x), layers.Dense(6, "relu")(extra)])
    outputs = {"map": conv(2)(x), "class": layers.Dense(3)(layers.Dense(8, "gelu")(features))}
    return keras.Model({"signal": signal, "extra": extra}, outputs)
