"""This module opens a user's text file, with errors that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from kerf.core.errors import KerfError
from kerf.utils.files import open_text


@contextmanager
def text_file(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Yield the open file. Bytes that the encoding doesn't allow are an error, never replaced."""
    try:
        try:
            file = open_text(path, encoding)
        except LookupError as error:
            raise KerfError(
                f"--encoding is a text encoding, such as cp1252 or shift_jis; got {encoding!r}."
            ) from error
        with file:
            yield file
    except OSError as error:
        raise KerfError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise KerfError(
            f"{path} is not {encoding or 'UTF-8'} text. Give its encoding, such as --encoding "
            "cp1252 for a file from Windows in a Western language, or save it as UTF-8."
        ) from error
