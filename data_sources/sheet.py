"""This module finds the table in a .csv file: its separator, header, rows and decimal mark."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kerf.core.column import rows_per_chunk
from kerf.core.errors import KerfError
from kerf.data_sources.numbers import are_numbers, parse_numbers
from kerf.utils.arrays import Array
from kerf.utils.files import open_text
from kerf.utils.text import gist

Rows = tuple[Array, Array]
"""Some rows are their line numbers, and their cells as a matrix of text."""

_SEPARATORS = ("\t", ";", "|", ",", " ")
_HEAD_ROWS = 30
"""The layout is judged by this many rows, so that the data outnumbers any titles above it."""
_stripped = np.frompyfunc(lambda cell: cell.strip().strip("\x1a\ufeff"), 1, 1)


class Sheet:
    """A sheet is the table in a text file, which is read a chunk at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        heads = {separator: _head(path, separator) for separator in _SEPARATORS}
        self._separator = max(heads, key=lambda separator: _tidiness(heads[separator][1]))
        lines, cells = heads[self._separator]
        if not (width := _usual_width(cells)):
            next(_read(path, ","), None)  # It names a quote that is left open.
            raise KerfError(
                f"There is no table of numbers in {path}. Give a .csv file with a header and "
                "a row for each sample."
            )
        # Titles above the table fill fewer cells than its rows do.
        full = (_widths(cells) >= width) & (2 * (cells != "").sum(1) > width - (width > 2))
        start = int((full & are_numbers(cells).any(1)).argmax())
        headers = np.flatnonzero(full[: start + _is_header(cells[start:], full[:start].any())])
        top = headers[-1] if len(headers) else start
        self.header = list(cells[top, : _widths(cells)[top]]) if len(headers) else []
        self._start = lines[top] + bool(self.header)
        self.width = max(len(self.header), width)
        self.columns: list[int] = np.flatnonzero((cells[top:, : self.width] != "").any(0)).tolist()

    def name(self, column: int) -> str:
        return "".join(self.header[column : column + 1])

    def place(self, line: int, column: int) -> str:
        title = repr(self.name(column)) if self.name(column) else column + 1
        return f"{self.path}, line {line}, column {title}"

    def chunks(self) -> Iterator[Rows]:
        """Yield the rows below the header, but for repeats of it."""
        for lines, cells in _read(self.path, self._separator):
            names = [self.name(column) for column in range(cells.shape[1])]
            kept = (lines >= self._start) & (cells != names).any(1)
            lines, cells = lines[kept], cells[kept]
            for row in np.flatnonzero((widths := _widths(cells)) > self.width):
                raise KerfError(
                    f"{self.path}, line {lines[row]} has {widths[row]} cells, and the table "
                    f"{self.width} columns. Put quotes around any cell that holds the separator."
                )
            if len(lines):
                yield lines, cells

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


def _read(path: Path, separator: str) -> Iterator[Rows]:
    """Yield the file's rows that aren't empty, all padded to one width."""
    with open_text(path) as file:
        width = 1 + max((line.count(separator) for line in file), default=0)
    as_text = {"dtype": object, "na_filter": False, "skipinitialspace": True}
    every_line = {"names": range(width), "index_col": False, "skip_blank_lines": False}
    size = max(rows_per_chunk((width,)), 2 * _HEAD_ROWS)
    try:
        with open_text(path) as file:
            for frame in pd.read_csv(file, sep=separator, chunksize=size, **as_text, **every_line):
                cells = _stripped(frame.to_numpy())
                filled = (cells != "").any(1)
                yield frame.index.to_numpy()[filled] + 1, cells[filled]
    except pd.errors.ParserError as error:
        raise KerfError(f"Can't read {path}: {gist(error)}. Is a quote left open?") from error


def _head(path: Path, separator: str) -> Rows:
    """Return the first rows, or none where this separator can't be the file's."""
    try:
        lines, cells = next(rows for rows in _read(path, separator) if len(rows[0]))
    except (KerfError, StopIteration):
        return np.zeros(0, int), np.zeros((0, 1), object)
    return lines[:_HEAD_ROWS], cells[:_HEAD_ROWS]


def _widths(cells: Array) -> Array:
    """Return each row's length without the empty cells at its end."""
    return cells.shape[1] - (cells != "")[:, ::-1].argmax(1)


def _usual_width(cells: Array) -> int:
    return int(max(pd.Series(_widths(cells)[are_numbers(cells).any(1)]).mode(), default=0))


def _is_header(cells: Array, has_header: bool) -> bool:
    """Tell whether the first row is a header that holds numbers, as pandas's 0, 1, 2 does."""
    names = [cell for cell in cells[0] if cell]
    counting = len(names) > 2 and names == [str(index) for index in range(len(names))]
    numeric = are_numbers(cells)
    below = (numeric | (np.arange(cells.shape[1]) >= _widths(cells)[:, None]))[1:].all(0)
    words = {cell.lower() for cell in cells[0, below & ~numeric[0]]} - {"", "na", "nan", "?"}
    return not has_header and (counting or bool(words))


def _tidiness(cells: Array) -> tuple[bool, int, int, bool]:
    """Rank a separator. The right one gives even rows, and few numbers stuck to other text."""
    width = _usual_width(cells)
    even = cells[_widths(cells) == width]
    stuck = sum(bool(re.search(r"\d\s*[\t;|,]|[\t;|]\s*\d", c)) for c in even[~are_numbers(even)])
    return width > 0, -stuck, len(even), width > 1
