"""The header, the checksum and the three sections of a packed file."""

import json
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kerf.core.errors import KerfError
from kerf.core.quantized import Integers
from kerf.targets.packed import tensors
from kerf.utils.arrays import Array
from kerf.utils.text import gist

MAGIC = b"\x89KRF"
VERSION = 1
MOST_BYTES = 2**31
_HEADER = struct.Struct("<4sHIQQ")
_CHECKSUM = struct.Struct("<I")
_LONGEST_MANIFEST = 2**26


def write(
    path: Path,
    about: Mapping[str, Any],
    weights: Mapping[str, Array],
    forms: Mapping[str, Integers],
) -> None:
    packed = tensors.encode(weights, forms)
    text = json.dumps({**about, **packed.index}, separators=(",", ":"))
    sections = (zlib.compress(text.encode(), 9), packed.raw, packed.coded)
    content = _HEADER.pack(MAGIC, VERSION, *map(len, sections)) + b"".join(sections)
    path.write_bytes(content + _CHECKSUM.pack(zlib.crc32(content)))


def is_packed(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def read(path: Path, most_bytes: int) -> tuple[dict[str, Any], dict[str, Array]]:
    """The manifest and the weights. Every size is checked before any memory is taken for it."""
    compressed, raw, coded = _sections(path, most_bytes)
    try:
        reader = zlib.decompressobj()
        text = reader.decompress(compressed, _LONGEST_MANIFEST)
        if not reader.eof:
            raise ValueError("its manifest is cut off or absurdly long")
        manifest = json.loads(text)
        _check_size(path, tensors.unpacked_bytes(manifest), most_bytes)
        return manifest, tensors.decode(tensors.Coded(manifest, raw, coded))
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, zlib.error) as error:
        raise damaged(path, gist(error)) from error


def damaged(path: Path, why: str) -> KerfError:
    return KerfError(f"{path} is damaged: {why}. Copy it again, or export it again.")


def _check_size(path: Path, size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise KerfError(
            f"{path} would take more than {most_bytes:,} bytes of memory. If the model really is "
            "that large, pass kerf.load a higher max_memory."
        )


def _sections(path: Path, most_bytes: int) -> tuple[bytes, bytes, bytes]:
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            if not header.startswith(MAGIC):
                raise KerfError(f"{path} is not a packed Kerf model. Bring a run's model.kerf.")
            if len(header) < _HEADER.size:
                raise damaged(path, "it is cut off")
            _, version, *lengths = _HEADER.unpack(header)
            if version > VERSION:
                raise KerfError(
                    f"{path} has format version {version}, and this Kerf reads up to {VERSION}. "
                    "Upgrade Kerf."
                )
            size, wanted = path.stat().st_size, _HEADER.size + sum(lengths) + _CHECKSUM.size
            if size != wanted:
                raise damaged(path, f"it has {size:,} bytes, and its header says {wanted:,}")
            _check_size(path, size - _LONGEST_MANIFEST, most_bytes)
            manifest, raw, coded = (file.read(length) for length in lengths)
            stored = file.read()
    except OSError as error:
        raise KerfError(f"Can't read {path}: {error.strerror}.") from error
    checksum = 0
    for part in (header, manifest, raw, coded):
        checksum = zlib.crc32(part, checksum)
    if stored != _CHECKSUM.pack(checksum):
        raise damaged(path, "its checksum is wrong")
    return manifest, raw, coded
