"""A U-Net is trained to give each pixel of the scenes its digit, and judged by mean IoU.

Usage: python -m benchmarks.segmenter OUT_FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from benchmarks.detector import convolved
from benchmarks.scenes import SIDE, scenes

_CLASSES = 11


def mean_iou(predict: Any, batches: Any) -> float:
    metric = keras.metrics.MeanIoU(_CLASSES)
    for images, masks in batches:
        metric.update_state(masks, np.argmax(predict(images), -1))
    return float(metric.result())


def data() -> dict[str, Any]:
    return {name: (each["images"], each["masks"]) for name, each in scenes().items()}


def main(out: Path, epochs: int = 6) -> None:
    keras.utils.set_random_seed(0)
    skips = [convolved(image := keras.Input((SIDE, SIDE, 1), name="image"), 16)]
    for width in (16, 32, 64):
        skips.append(convolved(convolved(skips[-1], width, 2), width))
    x = convolved(skips.pop(), 64)
    for width in (32, 16, 16):
        x = layers.Conv2DTranspose(width, 2, 2)(x)
        x = convolved(layers.Concatenate()([x, skips.pop()]), width)
    model = keras.Model(image, layers.Conv2D(_CLASSES, 1, name="classes")(x), name="unet")
    images, masks = data()["train"]
    rate = keras.optimizers.schedules.CosineDecay(1e-2, epochs * len(images) // 16)
    model.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(True))
    model.fit(images, masks, 16, epochs, verbose=2)
    model.save(out / "model.keras")
    (out / "report.json").write_text("{}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
