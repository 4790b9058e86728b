"""This module crops and flips (batch, height, width, channels) images at random."""

from dataclasses import dataclass

import numpy as np

from kerf.core.column import Column
from kerf.core.data import Samples
from kerf.utils.arrays import Array, generator


@dataclass(frozen=True)
class Augmentation:
    crop: bool = False
    flip: bool = False

    def __call__(self, images: Array, rng: np.random.Generator) -> Array:
        if self.crop:
            images = shifted(images, rng)
        if self.flip:
            mirror = rng.random(len(images)) < 0.5
            images = np.where(mirror[:, None, None, None], images[:, :, ::-1], images)
        return images


def shifted(images: Array, rng: np.random.Generator) -> Array:
    """Move each image by up to an eighth of its size, as CIFAR's usual 4 of 32 pixels does."""
    count, height, width = images.shape[:3]
    down, across = height // 8, width // 8
    padded = np.pad(images, ((0, 0), (down, down), (across, across), (0, 0)), "reflect")
    tops, lefts = rng.integers(2 * down + 1, size=count), rng.integers(2 * across + 1, size=count)
    return np.stack(
        [
            image[top : top + height, left : left + width]
            for image, top, left in zip(padded, tops, lefts, strict=True)
        ]
    )


def multiplied(samples: Samples, count: int, seed: int) -> Samples:
    """Return this many images with no labels: the given ones, then shifted and flipped copies."""
    ((name, column),), vary = samples.inputs.items(), Augmentation(crop=True, flip=True)

    def read(rows: Array) -> Array:
        images = np.array(column.read(samples.rows[rows % len(samples)]))
        for place in np.flatnonzero(rows >= len(samples)):
            images[place] = vary(images[place][None], generator(seed, "copy", int(rows[place])))[0]
        return images

    return Samples({name: Column(read, count)}, {}, np.arange(count))
