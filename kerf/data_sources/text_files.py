"""This module opens a user's text file, with errors that say what to do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from kerf.core.errors import KerfError
from kerf.utils.files import open_text


@contextmanager
def text_file(path: Path, encoding: str | None, errors: str = "strict") -> Iterator[TextIO]:
    try:
        try:
            file = open_text(path, encoding, errors)
        except LookupError as error:
            raise KerfError(
                f"--encoding is a text encoding, such as cp1252 or shift_jis; got {encoding!r}."
            ) from error
        with file:
            yield file
    except OSError as error:
        raise KerfError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise wrong_encoding(str(path), encoding) from error


def is_undecoded(text: str) -> bool:
    """Tell whether text that was read with surrogateescape held bytes that its encoding lacks."""
    return bool(re.search("[\udc80-\udcff]", text))


def wrong_encoding(place: str, encoding: str | None) -> KerfError:
    return KerfError(
        f"{place} is not {encoding or 'UTF-8'} text. Give the file's encoding, such as --encoding "
        "cp1252 for one from Windows in a Western language, or save it as UTF-8."
    )
