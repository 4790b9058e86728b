"""This module loads the data sets that Kerf knows by name."""

import gzip
import math
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

import keras
import numpy as np

from kerf.core.column import Column
from kerf.core.errors import KerfError
from kerf.data_sources.npz import read_npz
from kerf.utils.arrays import Array
from kerf.utils.text import gist

NAMES = ("digits", "mnist", "fashion-mnist", "cifar10")
_SYSTEM_FOLDER = Path("/usr/share/datasets")
_IDX_FILES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}
_CIFAR_FILES = {
    "train": [f"data_batch_{number}.bin" for number in range(1, 6)],
    "test": ["test_batch.bin"],
}


def load_builtin(name: str, data_dir: str | None) -> Mapping[str, Array | Column]:
    """Return the set's arrays under their .npz names. Images are (height, width, channels)."""
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return {"x_train": digits.images[..., None].astype(np.uint8), "y_train": digits.target}
    arrays = _from_folder(name, Path(data_dir).expanduser() if data_dir else _SYSTEM_FOLDER)
    if arrays is None and data_dir:
        own = (
            "the binary version's data_batch_1.bin" if name == "cifar10" else _IDX_FILES["x_train"]
        )
        raise KerfError(
            f"--data_dir {data_dir} doesn't hold {name}. Kerf looks for {name}.npz, or for {own} "
            "and the files that come with it."
        )
    arrays = arrays or _download(name)
    columns = {key: x if isinstance(x, Column) else Column.of(x) for key, x in arrays.items()}
    return {
        key: x.reshaped((*x.shape, 1)) if len(x.shape) == 2 else x for key, x in columns.items()
    }


def _from_folder(name: str, root: Path) -> Mapping[str, Array | Column] | None:
    read: Callable[[Path], dict[str, Array] | None]
    read = _read_cifar if name == "cifar10" else _read_idx_set
    for folder in (root / name, root / "cifar-10-batches-bin", root):
        if (folder / f"{name}.npz").is_file():
            return read_npz(folder / f"{name}.npz")
        try:
            if arrays := read(folder):
                return arrays
        except (OSError, EOFError, ValueError, struct.error) as error:
            raise KerfError(
                f"A {name} file in {folder} is cut off or damaged ({gist(error)}). Get it again."
            ) from error
    return None


def _read_idx_set(folder: Path) -> dict[str, Array] | None:
    arrays = {}
    for key, stem in _IDX_FILES.items():
        if (folder / f"{stem}.gz").is_file():
            raw = gzip.decompress((folder / f"{stem}.gz").read_bytes())
        elif (folder / stem).is_file():
            raw = (folder / stem).read_bytes()
        else:
            return None
        (rank,) = struct.unpack_from(">3xB", raw)
        shape = struct.unpack_from(f">{rank}I", raw, 4)
        arrays[key] = np.frombuffer(raw, np.uint8, math.prod(shape), 4 + 4 * rank).reshape(shape)
    return arrays


def _read_cifar(folder: Path) -> dict[str, Array] | None:
    arrays = {}
    for split, names in _CIFAR_FILES.items():
        if not all((folder / name).is_file() for name in names):
            return None
        records = np.concatenate(
            [np.fromfile(folder / name, np.uint8).reshape(-1, 1 + 3 * 32 * 32) for name in names]
        )
        arrays[f"x_{split}"] = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy()
        arrays[f"y_{split}"] = records[:, 0]
    return arrays


def _download(name: str) -> dict[str, Array]:
    try:
        train, test = getattr(keras.datasets, name.replace("-", "_")).load_data()
    except Exception as error:  # Keras raises a bare Exception where the network fails.
        raise KerfError(
            f"Can't download {name} ({gist(error, 160)}). Give a folder with its files as "
            "--data_dir, or a .npz as --dataset."
        ) from error
    return dict(zip(_IDX_FILES, (*train, *test), strict=True))
