"""Reads a user's .npz."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from kerf.core.errors import KerfError
from kerf.utils.arrays import Array
from kerf.utils.text import gist


def read_npz(path: Path) -> dict[str, Array]:
    if not zipfile.is_zipfile(path):
        raise KerfError(
            f"{path} is cut off, or is not a .npz file. Write it with "
            "numpy.savez(path, x_train=..., y_train=...)."
        )
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {key: archive[key] for key in archive.files}
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise KerfError(
                f"{path} holds Python objects, and loading those could run code. Save plain "
                "numeric arrays."
            ) from error
        raise KerfError(f"{path} is damaged ({gist(error)}). Save it again.") from error
