"""This module reads a plain text file, for a model that has a tokenizer."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from kerf.core.column import Column
from kerf.core.errors import KerfError
from kerf.data_sources.spool import Spool
from kerf.data_sources.text_files import text_file

_PASSAGE = re.compile(r"(?s).{1,1000}(?=\s|\Z)|.{1,1000}")
"""A passage ends before a space. It has some 230 tokens, whose logits take 50 MB in GPT-2."""
_CHUNK = 1024


def read_text(path: Path, encoding: str | None, is_prose: bool) -> Column:
    """Return each line that isn't empty, or for a language model consecutive passages."""
    spool = Spool(str(path))
    with text_file(path, encoding) as file:
        lines = (line.rstrip("\r\n") for line in file)
        samples = filter(str.strip, _passages(lines) if is_prose else map(str.strip, lines))
        while chunk := list(islice(samples, _CHUNK)):
            if any("\0" in sample for sample in chunk):
                raise KerfError(f"{path} is not text. If it is UTF-16, give --encoding utf-16.")
            spool.add(np.array(chunk, object))
    if not (column := spool.column()).count:
        raise KerfError(f"There is no text in {path}.")
    return column


def _passages(lines: Iterable[str]) -> Iterator[str]:
    rest = ""
    for line in lines:
        *whole, rest = _PASSAGE.findall(f"{rest}{line}\n")
        yield from whole
    yield rest
