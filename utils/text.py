"""These are small pieces of messages and tables."""

import difflib
import re
from collections.abc import Iterable, Sequence

from rich.box import Box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_RULED = Box("    \n    \n -  \n" + "    \n" * 5, ascii=True)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return ' Did you mean x?' for the nearest choice, or nothing where none is near."""
    near = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.5)
    return f" Did you mean {near[0]}?" if near else ""


def printable(text: str) -> str:
    """Spell out the text's control characters, so that it cannot drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def gist(error: BaseException | str, limit: int = 240) -> str:
    """Return a library's error on one short line."""
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split()) or type(error).__name__
    return printable(text if len(text) <= limit else text[: limit - 3] + "...").rstrip(".")


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Return aligned columns under a ruled header. The first `left` columns are flush left."""
    header, *body = ([Text(printable(cell)) for cell in row] for row in rows)
    columns = (Column(x, justify="left" if i < left else "right") for i, x in enumerate(header))
    grid = Table(*columns, box=_RULED, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in body:
        grid.add_row(*row)
    lines = Console(width=10_000).render_lines(grid, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)
