"""This module reads a user's .npz file, a few rows at a time."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from kerf.core.column import CHUNK_VALUES, Column, rows_per_chunk
from kerf.core.errors import KerfError
from kerf.data_sources.spool import Spool
from kerf.utils.arrays import Array
from kerf.utils.text import gist


def read_npz(path: Path) -> dict[str, Array | Column]:
    if not zipfile.is_zipfile(path):
        raise KerfError(
            f"{path} is cut off, or is not a .npz file. Write it with "
            "numpy.savez(path, x_train=..., y_train=...)."
        )
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.endswith(".npy"):
                    with archive.open(name) as member:
                        arrays[name.removesuffix(".npy")] = _read(member, path)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise KerfError(f"{path} is damaged ({gist(error)}). Save it again.") from error
    return arrays


def _read(member: IO[bytes], path: Path) -> Array | Column:
    npy = np.lib.format
    short = npy.read_magic(member) == (1, 0)
    header = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
    shape, by_column, dtype = header(member)
    if dtype.hasobject:
        raise KerfError(
            f"{path} holds Python objects, and loading those could run code. Save plain arrays; "
            "for labels that are text, labels.astype(str)."
        )
    if by_column or math.prod(shape) <= CHUNK_VALUES:
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)
    spool, size = Spool(str(path)), rows_per_chunk(shape[1:])
    for start in range(0, shape[0], size):
        part = (min(size, shape[0] - start), *shape[1:])
        spool.add(np.frombuffer(member.read(math.prod(part) * dtype.itemsize), dtype).reshape(part))
    return spool.column()
