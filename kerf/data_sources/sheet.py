"""This module finds the table in a .csv file: its separator, header, rows and decimal mark."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from kerf.core.column import rows_per_chunk
from kerf.core.errors import KerfError
from kerf.data_sources.features import plain_name
from kerf.data_sources.numbers import are_numbers, parse_numbers
from kerf.data_sources.text_files import is_undecoded, text_file, wrong_encoding
from kerf.utils.arrays import Array
from kerf.utils.text import gist

Rows = tuple[Array, Array]
"""Some rows are their line numbers, and their cells as a matrix of text."""

_SEPARATORS = ("\t", ";", "|", ",", " ")
_HEAD_ROWS = 30
"""The layout is judged by this many rows, so that the data outnumbers any titles above it."""
_EVERY_LINE_AS_TEXT = {
    "dtype": object,
    "na_filter": False,
    "skipinitialspace": True,
    "index_col": False,
    "skip_blank_lines": False,
    "encoding_errors": "surrogateescape",
}
_stripped = np.frompyfunc(lambda cell: cell.strip().strip("\x1a\ufeff"), 1, 1)


class Sheet:
    """A sheet is the table in a text file, which is read a chunk at a time."""

    def __init__(
        self, path: Path, encoding: str | None, text_names: Collection[str] | None = None
    ) -> None:
        """Find the table. Where it holds text, `text_names` are names that its header may have."""
        self.path, self._encoding = path, encoding
        heads = {separator: self._head(separator) for separator in _SEPARATORS}
        if text_names is None:
            self._separator = max(heads, key=lambda separator: _tidiness(heads[separator][1]))
        else:
            del heads[" "]
            self._separator = max(heads, key=lambda s: _text_tidiness(heads[s][1], text_names))
        lines, cells = heads[self._separator]
        if not len(cells) or (text_names is None and not _usual_width(cells)):
            next(self._read(","), None)  # It names a quote that is left open.
            raise self._no_table("of numbers " if text_names is None else "")
        if text_names is None:
            top, has_header, width = _numeric_layout(cells)
        else:
            top, has_header, width = _text_layout(cells, text_names)
        self.header: list[str] = list(cells[top, : _widths(cells)[top]]) if has_header else []
        self._start = lines[top] + has_header
        self.width = max(len(self.header), width)
        self.columns: list[int] = np.flatnonzero((cells[top:, : self.width] != "").any(0)).tolist()
        # Files that were joined repeat their header. One such as 0,1,2 could be a row as well.
        numeric = are_numbers(cells[top : top + 2])
        self._skips_repeats = has_header and bool((numeric[-1] & ~numeric[0]).any())

    def name(self, column: int) -> str:
        return "".join(self.header[column : column + 1]).encode(errors="replace").decode()

    def check_header(self) -> None:
        """Refuse a header that could not be decoded."""
        if any(map(is_undecoded, self.header)):
            raise wrong_encoding(f"The header of {self.path}", self._encoding)

    def cells(self, rows: Rows, columns: Sequence[int]) -> Array:
        """Return the cells of these columns, and refuse one that could not be decoded."""
        cells = rows[1][:, columns]
        if is_undecoded("".join(cells.flat)):
            row, at = np.argwhere(np.vectorize(is_undecoded)(cells))[0]
            raise wrong_encoding(self.place(rows[0][row], columns[at]), self._encoding)
        return cells

    def place(self, line: int, column: int) -> str:
        title = repr(self.name(column)) if self.name(column) else column + 1
        return f"{self.path}, line {line}, column {title}"

    def chunks(self) -> Iterator[Rows]:
        """Yield the rows below the header. There is at least one."""
        count = 0
        for lines, cells in self._read(self._separator):
            kept = lines >= self._start
            if self._skips_repeats:
                kept &= (cells[:, : len(self.header)] != np.array(self.header, object)).any(1)
            lines, cells = lines[kept], cells[kept]
            for row in np.flatnonzero((widths := _widths(cells)) > self.width):
                raise KerfError(
                    f"{self.path}, line {lines[row]} has {widths[row]} cells, and the table "
                    f"{self.width} columns. Put quotes around any cell that holds the separator."
                )
            if len(lines):
                count += len(lines)
                yield lines, cells
        if not count:
            raise self._no_table("")

    def decimal_mark(self, columns: Sequence[int]) -> str:
        """Return the mark of the first number that only one of the two can explain."""
        doubt = None
        for lines, table in self.chunks():
            cells = table[:, columns]
            if not re.search("[.,]", "".join(cells.flat)):
                continue
            point, comma = parse_numbers(cells, "."), parse_numbers(cells, ",")
            if (decisive := np.isnan(point) != np.isnan(comma)).any():
                return "," if np.isnan(point[decisive][0]) else "."
            # A comma is the decimal mark where it gives the smaller number.
            unusual = abs(comma) < abs(point) if self._separator != ";" else abs(comma - point) > 0
            for row, at in np.argwhere(unusual)[:1]:
                doubt = doubt or f"{self.place(lines[row], columns[at])}: {cells[row, at]}"
        if doubt:
            raise KerfError(
                f"{doubt} may have a decimal mark or a thousands separator, and no other number "
                "tells which. Save the file with no thousands separators, or more decimals."
            )
        return "."

    def _no_table(self, kind: str) -> KerfError:
        return KerfError(
            f"There is no table {kind}in {self.path}. Give a .csv file with a header and a row "
            "for each sample."
        )

    def _read(self, separator: str) -> Iterator[Rows]:
        """Yield the file's rows that aren't empty, all padded to one width."""
        # Bytes of another encoding do no harm in a title or in a column that isn't used.
        with text_file(self.path, self._encoding, "surrogateescape") as file:
            width = 1 + max((line.count(separator) for line in file), default=0)
            file.seek(0)
            size = max(rows_per_chunk((width,)), 2 * _HEAD_ROWS)
            options = {"sep": separator, "names": range(width), "chunksize": size}
            try:
                for frame in pd.read_csv(file, **options, **_EVERY_LINE_AS_TEXT):
                    cells = _stripped(frame.to_numpy())
                    filled = (cells != "").any(1)
                    yield frame.index.to_numpy()[filled] + 1, cells[filled]
            except pd.errors.ParserError as error:
                raise _QuoteError(
                    f"Can't read {self.path}: {gist(error)}. Is a quote left open?"
                ) from error

    def _head(self, separator: str) -> Rows:
        """Return the first rows, or none where this separator can't be the file's."""
        lines, cells = np.zeros(0, int), np.zeros((0, 1), object)
        with suppress(_QuoteError):
            for more_lines, more in self._read(separator):
                lines = np.concatenate([lines, more_lines])
                cells = np.concatenate([cells.reshape(-1, more.shape[1]), more])
                if len(lines) >= _HEAD_ROWS:
                    break
        return lines[:_HEAD_ROWS], cells[:_HEAD_ROWS]


class _QuoteError(KerfError):
    """The quotes don't pair up, at least under one separator."""


def _numeric_layout(cells: Array) -> tuple[int, bool, int]:
    """Return the table's top row, whether that is a header, and the number of columns."""
    width = _usual_width(cells)
    # Titles above the table fill fewer cells than its rows do.
    full = (_widths(cells) >= width) & (2 * (cells != "").sum(1) > width - (width > 2))
    start = int((full & are_numbers(cells).any(1)).argmax())
    if full[:start].any():
        return int(np.flatnonzero(full[:start])[-1]), True, width
    return start, _is_header(cells[start:]), width


def _text_layout(cells: Array, names: Collection[str]) -> tuple[int, bool, int]:
    """Do the same for a table with text, where only a known name or numbers below tell a header."""
    if (known := _known_names(cells, names)).any():
        return int(known.argmax()), True, 0
    width = _commonest(_widths(cells))
    top = int((_widths(cells) >= width).argmax())
    return top, _is_header(cells[top:]) or not are_numbers(cells[top]).any(), width


def _known_names(cells: Array, names: Collection[str]) -> Array:
    plain = set(map(plain_name, names))
    return np.array([len(plain.intersection(map(plain_name, row))) for row in cells], int)


def _widths(cells: Array) -> Array:
    """Return each row's length without the empty cells at its end."""
    return cells.shape[1] - (cells != "")[:, ::-1].argmax(1)


def _commonest(widths: Array) -> int:
    return int(max(pd.Series(widths).mode(), default=0))


def _usual_width(cells: Array) -> int:
    return _commonest(_widths(cells)[are_numbers(cells).any(1)])


def _is_header(cells: Array) -> bool:
    """Tell whether the first row is a header that holds numbers, as pandas's 0, 1, 2 does."""
    names = [cell for cell in cells[0] if cell]
    counting = len(names) > 2 and names == [str(index) for index in range(len(names))]
    numeric = are_numbers(cells)
    below = (numeric | (np.arange(cells.shape[1]) >= _widths(cells)[:, None]))[1:].all(0)
    words = {cell.lower() for cell in cells[0, below & ~numeric[0]]} - {"", "na", "nan", "?"}
    return counting or bool(words)


def _tidiness(cells: Array) -> tuple[bool, int, int, bool]:
    """Rank a separator. The right one gives even rows, and few numbers stuck to other text."""
    width = _usual_width(cells)
    even = cells[_widths(cells) == width]
    stuck = sum(bool(re.search(r"\d\s*[\t;|,]|[\t;|]\s*\d", c)) for c in even[~are_numbers(even)])
    # Under a wrong separator a title is as wide as the rows, and must not count for it.
    count = int((_widths(cells)[_numeric_layout(cells)[0] :] == width).sum()) if width else 0
    return width > 0, -stuck, count, width > 1


def _text_tidiness(cells: Array, names: Collection[str]) -> tuple[int, int]:
    """Rank a separator of a table with text. The right one shows known names and even rows."""
    width = _commonest(_widths(cells))
    even = int((_widths(cells) == width).sum()) if width > 1 else 0
    return int(_known_names(cells, names).max(initial=0)), even
