"""This module reads a folder of images, with a folder in it for each class."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps

from kerf.core.column import Column
from kerf.core.errors import KerfError
from kerf.data_sources.splits import split_named
from kerf.data_sources.spool import Spool
from kerf.utils.arrays import Array
from kerf.utils.console import Console
from kerf.utils.text import gist

_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_SUFFIXES = re.compile(r"\.(bmp|gif|jfif|jpe?g|p[gp]m|png|tiff?|webp)$", re.IGNORECASE)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_images(
    root: Path, shapes: Sequence[tuple[int | None, ...]], console: Console
) -> dict[str, Column]:
    """Return the images, at the model's size and channels, under a .npz file's names."""
    folders = _folders(root)
    splits = {split: folder for folder in folders if (split := split_named(folder.name))}
    if "train" not in splits:
        splits = {"train": root}
    elif others := [folder.name for folder in folders if folder not in splits.values()]:
        console.warn(f"These folders of {root} are not used: {', '.join(others)}.")
    classes = {split: _folders(folder) for split, folder in splits.items()}
    first = next(_images(splits["train"]), None)
    if first is None:
        raise KerfError(
            f"There are no images in {root}. Give a folder that holds a folder of images for "
            "each class."
        )
    shape, columns = _shape(first, shapes), {}
    for split, folder in splits.items():
        if classes["train"] and not classes[split]:
            console.warn(f"{folder} has no folder for each class, so it is not used.")
            continue
        if classes[split] and (loose := next(_images(folder, deep=False), None)):
            console.warn(f"Images outside the classes' folders, such as {loose}, are not used.")
        images, labels = Spool(str(folder)), Spool(str(folder))
        pairs = ((path, c.name) for c in classes[split] or [folder] for path in _images(c))
        for path, name in console.track(pairs, f"read {split}"):
            images.add(_resized(_decoded(path, math.prod(shape[2:])), shape)[None])
            labels.add(np.array([name]))
        columns[f"x_{split}"] = images.column()
        # One folder makes no classes: it is how Keras's loaders are given unlabelled images.
        if len(classes["train"]) > 1:
            columns[f"y_{split}"] = labels.column()
    return columns


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _folders(parent: Path) -> list[Path]:
    inside = (path for path in parent.iterdir() if path.is_dir() and not _is_stray(path.name))
    return sorted(path for path in inside if next(_images(path), None))


def _images(folder: Path, deep: bool = True) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise KerfError(f"Can't read {error.filename}: {error.strerror}.")

    for place, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if deep and not _is_stray(name))
        for name in sorted(names):
            if _SUFFIXES.search(name) and not _is_stray(name):
                yield Path(place) / name


def _shape(first: Path, shapes: Sequence[tuple[int | None, ...]]) -> tuple[int, ...]:
    """Return the model's image shape. Where it leaves a size open, the first image gives it."""
    expected = shapes[0] if shapes else (None, None, None)
    known_channels = expected[2:] in ((), (None,), *zip(_MODES))
    if len(shapes) > 1 or len(expected) not in (2, 3) or not known_channels:
        raise KerfError(
            "A folder of images suits a model with one input of (height, width, 1, 3 or 4 "
            f"channels); this one takes {', '.join(map(str, shapes))}. Give a .npz file."
        )
    found = _decoded(first, 3).shape
    return tuple(size or own for size, own in zip(expected, found, strict=False))


def _decoded(path: Path, channels: int) -> Array:
    try:
        with Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return np.atleast_3d(np.asarray(image.convert(_MODES[channels])))
    except Exception as error:  # Each decoder has errors of its own.
        raise KerfError(
            f"Can't read the image {path} ({gist(error, 100)}). Replace it, or remove it."
        ) from error


def _resized(pixels: Array, shape: tuple[int, ...]) -> Array:
    """Resize bilinearly with no smoothing, as Keras's image_dataset_from_directory does."""
    if pixels.shape[:2] != shape[:2]:
        pixels = np.rint(tf.image.resize(pixels, shape[:2]).numpy()).astype(np.uint8)
    return pixels.reshape(shape)
