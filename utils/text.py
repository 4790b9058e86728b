"""Small pieces of messages and tables."""

import difflib
import re
from collections.abc import Iterable, Sequence


def suggestion(word: str, choices: Iterable[str]) -> str:
    """' Did you mean x?' for the nearest choice, or nothing where none is near."""
    near = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.5)
    return f" Did you mean {near[0]}?" if near else ""


def printable(text: str) -> str:
    """The text with control characters spelled out, so that it cannot drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def gist(error: BaseException | str, limit: int = 240) -> str:
    """A library's error on one short line."""
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split()) or type(error).__name__
    return printable(text if len(text) <= limit else text[: limit - 3] + "...").rstrip(".")


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Aligned columns under a ruled header. The first `left` columns are flush left."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
