"""This module decodes one image file to the size and the channels that a model takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps

from kerf.core.errors import KerfError
from kerf.utils.arrays import Array
from kerf.utils.text import gist

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_PNG_DEPTH_AT = 24
"""A PNG file's bit depth follows its signature, the start of its header, and its size."""
_TIFF_BITS_PER_SAMPLE = 258


@contextmanager
def _opened(path: Path | BinaryIO) -> Iterator[Any]:
    try:
        with Image.open(path, formats=_FORMATS) as file:
            yield file
    except KerfError:
        raise
    except Exception as error:  # Each decoder has errors of its own.
        name = f"the image {path}" if isinstance(path, Path) else "an image in the records"
        raise KerfError(
            f"Can't read {name} ({gist(error, 100)}). Replace it, or remove it."
        ) from error


def is_deep(path: Path) -> bool:
    """Tell whether the image has more than 8 bits for each value."""
    with _opened(path) as file:
        if file.format == "TIFF":
            return bool(np.max(file.tag_v2.get(_TIFF_BITS_PER_SAMPLE, 8)) > 8)
        if file.format != "PNG":
            return file.mode[0] in "IF"
        with path.open("rb") as raw:
            return raw.read(_PNG_DEPTH_AT + 1)[-1] > 8


def decoded(path: Path | BinaryIO, channels: int, deep: bool) -> Array:
    """Return the pixels as (height, width, channels): as stored if `deep`, or else in 8 bits."""
    with _opened(path) as file:
        image = ImageOps.exif_transpose(file)
        if deep and image.mode[0] in "IF" and channels < 4:
            return np.repeat(np.asarray(image, np.float32)[..., None], channels, -1)
        # Pillow keeps only the high byte of each colour.
        if deep and file.format == "PNG" and isinstance(path, Path):
            return tf.io.decode_png(path.read_bytes(), channels, tf.uint16).numpy().astype("f4")
        if deep:
            raise KerfError(
                f"Kerf can't read all the bits of {path} into {channels} channels. Save the "
                "images as 16-bit PNG files, or in a .npz file."
            )
        if image.mode == "F":
            raise KerfError(
                f"{path} holds floats, and other images of the data hold 8-bit values. Save them "
                "all in one form."
            )
        if image.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.atleast_3d(np.asarray(image.convert(MODES[channels])))


def cropped(pixels: Array, shape: tuple[int, ...]) -> Array:
    """Return the largest middle part that has the proportions of this shape."""
    rows, columns = pixels.shape[:2]
    height = np.clip(columns * shape[0] // shape[1], 1, rows)
    width = np.clip(rows * shape[1] // shape[0], 1, columns)
    top, left = (rows - height) // 2, (columns - width) // 2
    return pixels[top : top + height, left : left + width]


def resized(pixels: Array, shape: tuple[int, ...]) -> Array:
    """Resize bilinearly with no smoothing, as Keras's image_dataset_from_directory does."""
    if pixels.shape[:2] != shape[:2]:
        values = tf.image.resize(pixels, shape[:2]).numpy()
        pixels = np.rint(values).astype(np.uint8) if pixels.dtype == np.uint8 else values
    return pixels.reshape(shape)
