"""A bundle is lists and dicts of arrays, numbers and text, as bytes. Reading it runs no code."""

import hashlib
import json
import math
from typing import Any

import numpy as np

_ARRAY = "__array__"


def pack(value: Any) -> bytes:
    return b"".join(_parts(value))


def _parts(value: Any) -> list[Any]:
    """Return a line of JSON in which each array is its type, shape and offset, then the arrays."""
    blobs: list[Any] = []

    def describe(item: Any) -> Any:
        if isinstance(item, np.generic):
            item = np.asarray(item)
        if not isinstance(item, np.ndarray):
            raise TypeError(f"a bundle can't hold {type(item).__name__}")
        blobs.append(item.tobytes() if item.dtype.hasobject else item.ravel().view(np.uint8))
        return {_ARRAY: [item.dtype.name, item.shape, sum(map(len, blobs[:-1]))]}

    return [json.dumps(value, default=describe).encode(), b"\n", *blobs]


def unpack(content: bytes) -> Any:
    """Tuples come back as lists."""
    start = content.index(b"\n") + 1

    def restore(entry: dict[str, Any]) -> Any:
        if _ARRAY not in entry:
            return entry
        dtype, shape, offset = entry[_ARRAY]
        values = np.frombuffer(content, dtype, math.prod(shape), start + offset)
        return values.reshape(shape).copy()

    return json.loads(content[:start], object_hook=restore)


def digest(value: Any) -> str:
    found = hashlib.sha256()
    for part in _parts(value):
        found.update(part)
    return found.hexdigest()[:24]
