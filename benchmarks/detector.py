"""A single-shot detector of the scenes' digits is trained, and judged by pycocotools.

Usage: python -m benchmarks.detector OUT_FOLDER
"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.scenes import SIDE, scenes

_GRIDS = {8: 0.25, 4: 0.42}
ANCHORS = np.array(
    [
        ((row + 0.5) / cells, (column + 0.5) / cells, size, size)
        for cells, size in _GRIDS.items()
        for row, column in np.ndindex(cells, cells)
    ],
    np.float32,
)
"""Each has its centre, its height and its width."""


class Decode(layers.Layer):
    def call(self, offsets: Any, chances: Any) -> dict[str, Any]:
        centres = ANCHORS[:, :2] + 0.1 * offsets[..., :2] * ANCHORS[:, 2:]
        halves = ANCHORS[:, 2:] * tf.exp(0.2 * offsets[..., 2:]) / 2
        boxes = tf.concat([centres - halves, centres + halves], -1)[:, :, None]
        found = tf.image.combined_non_max_suppression(boxes, chances[..., 1:], 6, 12, 0.45, 0.05)
        return dict(zip(("boxes", "scores", "classes", "count"), found, strict=True))


def convolved(x: Any, width: int, stride: int = 1) -> Any:
    x = layers.Conv2D(width, 3, stride, "same", use_bias=False)(x)
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))


def _heads() -> Any:
    x = image = keras.Input((SIDE, SIDE, 1), name="image")
    for width, stride in ((16, 2), (32, 2), (32, 1), (64, 2), (64, 1)):
        x = convolved(x, width, stride)
    maps = [x, convolved(convolved(x, 96, 2), 96)]
    offsets, scores = (
        layers.Concatenate(1, name=name)(
            [layers.Reshape((-1, size))(layers.Conv2D(size, 3, padding="same")(x)) for x in maps]
        )
        for name, size in (("offsets", 4), ("logits", 11))
    )
    return keras.Model(image, [offsets, layers.Softmax(name="chances")(scores)])


def _targets(boxes: Any) -> tuple[Any, Any]:
    """Each box gets its best anchor, and those that it overlaps by half."""
    low, high = ANCHORS[:, :2] - ANCHORS[:, 2:] / 2, ANCHORS[:, :2] + ANCHORS[:, 2:] / 2
    sizes = boxes[:, 2:4] - boxes[:, :2]
    sides = np.minimum(high[:, None], boxes[:, 2:4]) - np.maximum(low[:, None], boxes[:, :2])
    shared = sides.clip(0).prod(-1)
    overlaps = shared / (ANCHORS[:, 2:].prod(-1)[:, None] + sizes.prod(-1) - shared)
    overlaps[overlaps.argmax(0), np.arange(len(boxes))] = 1
    own, has = overlaps.argmax(1), overlaps.max(1) > 0.45
    moves = (boxes[own, :2] + sizes[own] / 2 - ANCHORS[:, :2]) / ANCHORS[:, 2:] / 0.1
    offsets = np.c_[moves, np.log(sizes[own] / ANCHORS[:, 2:]) / 0.2, has]
    return offsets, has * (boxes[own, 4] + 1)


def _box_loss(truth: Any, offsets: Any) -> Any:
    return truth[..., 4] * keras.losses.huber(truth[..., :4], offsets) * 2


def coco_map(predict: Any, batches: Any) -> float:
    def entry(image: int, box: Any, kind: float) -> dict[str, Any]:
        top, left, height, width = SIDE * np.r_[box[:2], box[2:4] - box[:2]]
        own = {"bbox": [left, top, width, height], "area": height * width, "iscrowd": 0}
        return own | {"image_id": image, "category_id": int(kind)}

    truths, guesses, count = list[Any](), list[Any](), 0
    for images, targets in batches:
        found = predict(images)
        for row, boxes in enumerate(targets):
            truths += [entry(count + row, box, box[4]) for box in boxes]
            own = (found[key][row, : found["count"][row]] for key in ("boxes", "classes", "scores"))
            guesses += [
                entry(count + row, a, b) | {"score": c} for a, b, c in zip(*own, strict=True)
            ]
        count += len(images)
    with redirect_stdout(None):
        (truth := COCO()).dataset = {
            "info": {},
            "images": [{"id": number} for number in range(count)],
            "categories": [{"id": number} for number in range(10)],
            "annotations": [each | {"id": number} for number, each in enumerate(truths, 1)],
        }
        truth.createIndex()
        if not guesses:
            return 0.0
        judge = COCOeval(truth, truth.loadRes(guesses), "bbox")
        judge.params.areaRng, judge.params.areaRngLbl = judge.params.areaRng[:1], ["all"]
        judge.evaluate(), judge.accumulate(), judge.summarize()
    return float(judge.stats[0])


def data() -> dict[str, Any]:
    return {name: (each["images"], each["boxes"]) for name, each in scenes().items()}


def trained_heads(images: Any, boxes: Any, epochs: int = 12) -> Any:
    keras.utils.set_random_seed(0)
    heads = _heads()
    rate = keras.optimizers.schedules.CosineDecay(5e-3, epochs * len(images) // 32)
    heads.compile(keras.optimizers.Adam(rate), [_box_loss, "sparse_categorical_crossentropy"])
    targets = [np.stack(each) for each in zip(*map(_targets, boxes), strict=True)]
    heads.fit(images, targets, 32, epochs, verbose=2)
    return heads


def main(out: Path) -> None:
    heads = trained_heads(*data()["train"])
    keras.Model(heads.input, Decode()(*heads.outputs), name="detector").save(out / "model.keras")
    (out / "report.json").write_text("{}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
