"""This module reads a folder of images, with a folder in it for each class."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kerf.core.column import Column
from kerf.core.data import Port
from kerf.core.errors import KerfError
from kerf.data_sources.images import MODES, cropped, decoded, is_deep, resized
from kerf.data_sources.splits import by_split, split_in, split_named
from kerf.data_sources.spool import Spool
from kerf.utils.console import Console

_SUFFIXES = re.compile(r"\.(bmp|gif|jfif|jpe?g|p[gp]m|png|tiff?|webp)$", re.IGNORECASE)
_STRAYS = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def has_images(folder: Path) -> bool:
    return any(_images(folder))


def read_images(
    root: Path, inputs: Sequence[Port], console: Console, crop: bool = False
) -> dict[str, Column]:
    """Return the images, at the model's size and channels, under a .npz file's names.

    With `crop` they keep their proportions and lose their edges, as in KerasHub.
    """
    skipped = _skipped(root)
    if not (has_images(root) or _folders(root)):
        raise KerfError(
            f"There are no images in {root} that Kerf reads. Give a folder that holds a folder of "
            f"images for each class. {skipped}".strip()
        )
    if skipped:
        console.warn(skipped)
    splits = _splits(_unwrapped(root), console)
    classes = {split: _folders(folder) for split, folder in splits.items()}
    _warn_of_shared_folders(classes["train"], console)
    sources = {split: classes[split] or [folder] for split, folder in splits.items()}
    # Among 8-bit images, 16-bit ones are brought to the same range.
    deep = all(is_deep(path) for each in sources.values() for c in each for path in _images(c))
    shape, columns = _shape(next(_images(sources["train"][0])), inputs, deep), {}
    for split, folder in splits.items():
        if classes["train"] and not classes[split]:
            console.warn(f"{folder.name}/ has no folder for each class, so it is not used.")
            continue
        if classes[split] and (loose := len([*_images(folder, nested=False)])):
            console.warn(
                f"{loose} image(s) beside the classes' folders in {folder.name}/ are not used."
            )
        images, labels = Spool(str(folder)), Spool(str(folder))
        pairs = ((path, c.name) for c in sources[split] for path in _images(c))
        for path, name in console.track(pairs, f"read {split}"):
            pixels = decoded(path, math.prod(shape[2:]), deep)
            images.add(resized(cropped(pixels, shape) if crop else pixels, shape)[None])
            labels.add(np.array([name]))
        columns[f"x_{split}"] = images.column()
        # One folder makes no classes: it is how Keras's loaders are given unlabelled images.
        if len(classes["train"]) > 1:
            columns[f"y_{split}"] = labels.column()
    return columns


def _unwrapped(folder: Path) -> Path:
    """Go down through folders that hold just one folder of folders, as an archive leaves them."""
    inside = _folders(folder)
    wraps = len(inside) == 1 and _folders(inside[0]) and not any(_images(folder, nested=False))
    return _unwrapped(inside[0]) if wraps else folder


def _splits(root: Path, console: Console) -> dict[str, Path]:
    folders = _folders(root)
    # A class may have such a name as bullet_train, but then others have none and it has no folders.
    named = [folder for folder in folders if split_in(folder.name)]
    all_named = len(named) == len(folders) > 1
    splits = {split: folder for folder in folders if (split := split_named(folder.name))}
    if "train" not in splits:
        splits = by_split([folder for folder in named if all_named or _folders(folder)])
    if "train" not in splits and all_named:
        raise KerfError(
            f"The folders of {root} look like splits ({', '.join(f.name for f in folders)}), and "
            "none is for training. Rename one to train, or give one of them as --dataset."
        )
    if "train" not in splits:
        return {"train": root}
    if others := [folder.name for folder in folders if folder not in splits.values()]:
        console.warn(f"These folders of {root.name}/ are not used: {', '.join(others)}.")
    return {split: _unwrapped(folder) for split, folder in splits.items()}


def _warn_of_shared_folders(classes: Sequence[Path], console: Console) -> None:
    inner = {tuple(folder.name for folder in _folders(each)) for each in classes}
    if len(classes) > 1 and len(inner) == 1 and len(names := inner.pop()) > 1:
        console.warn(
            f"The classes are taken to be {', '.join(each.name for each in classes[:5])}, though "
            f"each holds the folders {', '.join(names[:5])}. The layout for splits is "
            "train/CLASS/ and test/CLASS/."
        )


def _skipped(root: Path) -> str:
    """Return a sentence that counts the files that Kerf doesn't read, if there are any."""
    others = (path for path in _files(root) if not _SUFFIXES.search(path.name))
    counts = Counter(path.suffix.lower() or "with no suffix" for path in others)
    kinds = ", ".join(f"{count} {suffix}" for suffix, count in counts.most_common(5))
    advice = "Convert any images among them to PNG or JPEG."
    return (
        f"Kerf skipped {counts.total()} file(s) in {root.name}/: {kinds}. {advice}"
        if counts
        else ""
    )


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in _STRAYS


def _folders(parent: Path) -> list[Path]:
    inside = (path for path in parent.iterdir() if path.is_dir() and not _is_stray(path.name))
    return sorted(filter(has_images, inside))


def _images(folder: Path, nested: bool = True) -> Iterator[Path]:
    return (path for path in _files(folder, nested) if _SUFFIXES.search(path.name))


def _files(folder: Path, nested: bool = True) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise KerfError(f"Can't read {error.filename}: {error.strerror}.")

    for place, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if nested and not _is_stray(name))
        yield from (Path(place) / name for name in sorted(names) if not _is_stray(name))


def _shape(first: Path, inputs: Sequence[Port], deep: bool) -> tuple[int, ...]:
    """Return the model's image shape. Where it leaves a size open, the first image gives it."""
    expected = inputs[0].shape if inputs else (None, None, None)
    known_channels = expected[2:] in ((), (None,), *zip(MODES))
    if len(inputs) > 1 or len(expected) not in (2, 3) or not known_channels:
        raise KerfError(
            "A folder of images suits a model with one input of (height, width, 1, 3 or 4 "
            f"channels); this one takes {', '.join(str(port.shape) for port in inputs)}. Give a "
            ".npz file."
        )
    found = decoded(first, 3, deep).shape
    return tuple(size or own for size, own in zip(expected, found, strict=False))
