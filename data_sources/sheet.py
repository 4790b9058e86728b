"""Finds the table in a .csv file: its separator, its header, its rows and its decimal mark."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from kerf.core.errors import KerfError
from kerf.data_sources.numbers import readings
from kerf.utils.files import open_text

Row = tuple[int, list[str]]
"""A line's number and its cells."""

_SEPARATORS = ("\t", ";", "|", ",", " ")
_SAMPLE = 30


class Sheet:
    def __init__(self, path: Path) -> None:
        self.path = path
        samples = {mark: self._sample(mark) for mark in _SEPARATORS}
        self._separator = max(samples, key=lambda mark: _tidiness(samples[mark]))
        rows = samples[self._separator]
        if not any(_numbers(cells) for _, cells in rows):
            raise KerfError(
                f"There is no table of numbers in {path}. Give a .csv file with a header and "
                "a row for each sample."
            )
        width = _usual_width(rows)
        # Titles above the table fill fewer cells than its rows do.
        start = next(
            i for i, (_, cells) in enumerate(rows) if _numbers(cells) and _is_full(cells, width)
        )
        headers = [row for row in rows[:start] if _is_full(row[1], width)]
        self.header: list[str] = headers[-1][1] if headers else []
        self._start = headers[-1][0] + 1 if headers else rows[start][0]
        first, after = rows[start][1], [cells for _, cells in rows[start + 1 :]]
        if not headers and _is_header(first, after):
            self.header, self._start = first, rows[start][0] + 1
        used = [self.header, *(cells for line, cells in rows if line >= self._start)]
        self.width = max(len(self.header), width)
        self.columns = [i for i in range(self.width) if any(any(c[i : i + 1]) for c in used)]

    def name(self, column: int) -> str:
        return "".join(self.header[column : column + 1])

    def place(self, line: int, column: int) -> str:
        title = repr(self.name(column)) if self.name(column) else column + 1
        return f"{self.path}, line {line}, column {title}"

    def rows(self) -> Iterator[Row]:
        for line, cells in self._lines(self._separator):
            if line < self._start or cells == self.header:
                continue
            if len(cells) > self.width:
                raise KerfError(
                    f"{self.path}, line {line} has {len(cells)} cells, and the table "
                    f"{self.width} columns. Put quotes around any cell that holds the separator."
                )
            yield line, cells + [""] * (self.width - len(cells))

    def decimal_mark(self, columns: Sequence[int]) -> str:
        """The first number that only one mark can explain settles it."""
        doubt = None
        for line, cells in self.rows():
            if not re.search("[.,]", "".join(cells)):
                continue
            for column in columns:
                found = readings(cells[column])
                if len(found) == 1:
                    return next(iter(found))
                unusual = "," in cells[column] or self._separator == ";"
                if doubt is None and unusual and len(set(found.values())) > 1:
                    doubt = f"{self.place(line, column)}: {cells[column]}"
        if doubt:
            raise KerfError(
                f"{doubt} may have a decimal mark or a thousands separator, and no other number "
                "tells which. Save the file with no thousands separators, or more decimals."
            )
        return "."

    def _sample(self, separator: str) -> list[Row]:
        try:
            return list(itertools.islice(self._lines(separator), _SAMPLE))
        except KerfError:
            return []

    def _lines(self, separator: str) -> Iterator[Row]:
        with open_text(self.path) as file:
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
            try:
                for raw in reader:
                    cells = [cell.strip().strip("\x1a\ufeff") for cell in raw]
                    while cells and not cells[-1]:
                        cells.pop()
                    if cells:
                        yield reader.line_num, cells
            except csv.Error as error:
                raise KerfError(
                    f"{self.path}, line {reader.line_num}: {error}. Is a quote left open?"
                ) from error


def _numbers(cells: Sequence[str]) -> int:
    return sum(bool(readings(cell)) for cell in cells)


def _usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(cells) for _, cells in rows if _numbers(cells))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _is_full(cells: Sequence[str], width: int) -> bool:
    return len(cells) >= width and 2 * sum(map(bool, cells)) > width - (width > 2)


def _is_header(first: Sequence[str], after: Sequence[Sequence[str]]) -> bool:
    """A header may hold numbers, as pandas's 0, 1, 2 does."""
    names = [cell for cell in first if cell]
    if len(names) > 2 and names == [str(index) for index in range(len(names))]:
        return True
    numeric = (all(readings(c[i]) for c in after if i < len(c)) for i in range(len(first)))
    return any(
        is_numeric and cell and not readings(cell) and cell.lower() not in ("na", "nan", "?")
        for cell, is_numeric in zip(first, numeric, strict=True)
    )


def _tidiness(rows: Sequence[Row]) -> tuple[int, int, bool]:
    """The right separator leaves few cells with digits that aren't numbers, in even rows."""
    width = _usual_width(rows)
    tidy = [cells for _, cells in rows if len(cells) == width]
    stuck = sum(
        bool(re.search(r"\d\s*[\t;|,]|[\t;|]\s*\d", cell)) and not readings(cell)
        for cells in tidy
        for cell in cells
    )
    return -stuck if width else -(10**9), len(tidy), width > 1
