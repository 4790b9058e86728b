"""Handwritten digits are scattered on a canvas, for a detector.

The digits are scikit-learn's copy of the UCI set, and no digit is in two splits.
"""

from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

SIDE = 64
_COUNTS = {"train": 6000, "val": 1500, "test": 1500}
Scenes = dict[str, Any]


def _scene(images: Any, labels: Any, rng: Any) -> tuple[Any, Any]:
    """Return the picture, and its rows of (top, left, bottom, right, class)."""
    canvas, boxes = rng.normal(0.1, 0.1, (SIDE, SIDE)), []
    taken = np.zeros_like(canvas, bool)
    for pick in rng.integers(len(images), size=rng.integers(1, 7)):
        height = rng.integers(12, 33)
        width = round(height * rng.uniform(0.8, 1))
        top, left = rng.integers(SIDE - height + 1), rng.integers(SIDE - width + 1)
        place = np.s_[top : top + height, left : left + width]
        if taken[place].mean() < 0.1:
            ink = np.asarray(Image.fromarray(images[pick]).resize((width, height), 2))
            canvas[place] += ink * rng.uniform(0.6, 1)
            taken[place] = True
            boxes.append([*np.array([top, left, top + height, left + width]) / SIDE, labels[pick]])
    return canvas.clip(0, 1)[..., None].astype("f4"), np.array(boxes, "f4")


def scenes() -> dict[str, Scenes]:
    bunch, rng = load_digits(), np.random.default_rng(0)
    parts = np.split(rng.permutation(len(bunch.target)), [1197, 1497])
    found = {}
    for (name, count), part in zip(_COUNTS.items(), parts, strict=True):
        digits = (bunch.images[part] / 16).astype("f4"), bunch.target[part]
        images, boxes = zip(*(_scene(*digits, rng) for _ in range(count)), strict=True)
        found[name] = {"images": np.stack(images), "boxes": [*boxes]}
    return found
