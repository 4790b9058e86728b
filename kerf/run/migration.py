"""A checkpoint of version 1 becomes one of version 2."""

import json
import math
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from kerf.config.flags import HEADER
from kerf.core.checkpoint import EARLIER_PLANS, Checkpoint
from kerf.utils.bundles import unpack

_RECORD = struct.Struct("<IQI")
"""A record begins with the lengths of its key and of its content, and the CRC-32 of both."""
_MERGED = ("opened", "levels2")
"""Version 1 kept some searches in sections of these names, apart from the first release's."""


def migrate(folder: Path) -> None:
    """Add the new files. This can be done again, until checkpoint.json has the new version.

    Its scores are of another kind, so a search starts again, unless training had begun. Those
    weights fit only the plan that won, and the search is then given the old plans, best first.
    """
    checkpoint, scores = Checkpoint(folder), defaultdict[str, list[tuple[float, Any]]](list)
    is_first_release = (folder / "flags.txt").read_text("utf-8").startswith(f"{HEADER}1")
    for name, content in _records(folder / "journal"):
        key = json.loads(name)
        while isinstance(key, list) and key[0] in _MERGED:
            key = key[1]
        if not (is_first_release or '["solve"' in name or '["refit"' in name):
            checkpoint.remember(key, partial(unpack, content), always=True)
        match '["score"' in name and unpack(content):
            case [_, float(full)] if math.isfinite(full):
                section = ""
                while key[0] != "score":
                    section, key = section + f"{key[0]}-" * (key[0] not in _MERGED), key[1]
                scores[section].append((full, key[1][0]))
    for section, found in scores.items() if any(folder.glob("*.state")) else ():
        checkpoint.save(section + EARLIER_PLANS, [choice for _, choice in sorted(found)])
    for path in folder.glob("*.state"):
        for name, content in _records(path):
            for section in _MERGED:
                name = name.removeprefix(f"{section}-")
            checkpoint.save(name, _training(unpack(content)))


def _training(saved: dict[str, Any]) -> dict[str, Any]:
    """A gradual mask had its progress beside it, as a float64. The start can't be checked."""
    state = [x for x in saved["state"] if x.ndim or x.dtype.name != "float64"]
    return saved | {"start": None, "state": state}


def _records(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the records up to the first that is torn."""
    content, at = path.read_bytes() if path.is_file() else b"", _RECORD.size
    while at <= len(content):
        key_length, length, checksum = _RECORD.unpack_from(content, at - _RECORD.size)
        record = content[at : at + key_length + length]
        if not key_length or zlib.crc32(record) != checksum:
            return
        yield record[:key_length].decode(), record[key_length:]
        at += len(record) + _RECORD.size
