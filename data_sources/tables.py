"""Reads a .csv file: the label columns, and all the others as one input."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kerf.config.settings import Settings
from kerf.core.column import Column, rows_per_chunk
from kerf.core.errors import KerfError
from kerf.data_sources.numbers import parse_number, readings
from kerf.data_sources.sheet import Row, Sheet
from kerf.data_sources.spool import Spool
from kerf.utils.arrays import Array
from kerf.utils.console import Console
from kerf.utils.text import suggestion

_MISSING = ("", "?", "-", "na", "n/a", "#n/a", "nan", "null")


def read_table(path: Path, settings: Settings, outputs: int, console: Console) -> dict[str, Column]:
    """Under a .npz file's names. Several label columns make one label, or one for each output."""
    sheet = Sheet(path)
    labels = _label_columns(sheet, settings.label_column)
    features = [column for column in sheet.columns if column not in labels]
    if sheet.header and features and re.fullmatch(r"|Unnamed: 0", sheet.name(features[0])):
        console.warn(f"The first column of {path} has no name, so it is taken for row numbers.")
        features.pop(0)
    if not features:
        raise KerfError(f"{path} has no column besides its labels. Is the separator unusual?")
    groups = {"x_train": features}
    if len(labels) == outputs > 1:
        groups |= {f"y_train_{index}": [column] for index, column in enumerate(labels)}
    elif labels:
        groups["y_train"] = labels
    _, first = next(sheet.rows())
    named = {c for c in labels if not readings(first[c]) or first[c] in settings.class_names}
    named = {group[0] for group in groups.values() if len(group) == 1} & named
    mark = sheet.decimal_mark([c for c in (*features, *labels) if c not in named])
    spools = {name: Spool(str(path)) for name in groups}
    rows, size = iter(console.track(sheet.rows(), "read")), rows_per_chunk((10 * sheet.width,))
    while lot := list(itertools.islice(rows, size)):
        for name, columns in groups.items():
            if columns[0] in named:
                spools[name].add(_names(sheet, lot, columns[0], settings.class_names))
            else:
                spools[name].add(_numbers(sheet, lot, columns, mark, name == "x_train"))
    return {name: spool.column() for name, spool in spools.items()}


def _plain(name: str) -> str:
    return re.sub(r"[\s_\-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _label_columns(sheet: Sheet, wanted: Sequence[str]) -> list[int]:
    names = {column: sheet.name(column) for column in sheet.columns}
    if _plain(joined := ",".join(wanted)) in {_plain(n) for n in names.values() if "," in n}:
        wanted = [joined]
    found = []
    for name in wanted:
        hits = [column for column, own in names.items() if own == name]
        hits = hits or [column for column, own in names.items() if _plain(own) == _plain(name)]
        if not hits and re.fullmatch(r"-?[1-9]\d*", name) and abs(int(name)) <= len(names):
            hits = [sheet.columns[int(name) - (int(name) > 0)]]
        if len(hits) > 1:
            raise KerfError(f"{sheet.path} has {len(hits)} columns named {name!r}. Rename them.")
        if not hits:
            listed = ", ".join(list(names.values())[:12]) + (", ..." if len(names) > 12 else "")
            raise KerfError(
                f"--label_column is a column's name, or its place from 1 (-1 is the last), and "
                f"{sheet.path} has no {name!r}. It has {listed if sheet.header else 'no header'}."
                + suggestion(name, filter(None, names.values()))
            )
        found += hits
    return found


def _names(sheet: Sheet, rows: Sequence[Row], column: int, known: Sequence[str]) -> Array:
    for line, cells in rows:
        if cells[column].lower() in _MISSING and cells[column] not in known:
            raise KerfError(
                f"{sheet.place(line, column)}: the label is missing ({cells[column]!r}). Fill or "
                "drop such rows; if that is a class, list it in --class_names."
            )
    return np.array([cells[column] for _, cells in rows], object)


def _numbers(
    sheet: Sheet, rows: Sequence[Row], columns: Sequence[int], mark: str, is_input: bool
) -> Array:
    table = [[cells[column] for column in columns] for _, cells in rows]
    # Most files are plain, and NumPy reads those many times as fast.
    if not re.search(rf"[^\d{mark}eE+\-]", "".join(map("".join, table))):
        try:
            plain = table if mark == "." else [[c.replace(",", ".") for c in r] for r in table]
            values = np.array(plain, float)
        except ValueError:
            values = np.array(np.nan)
        if np.isfinite(values).all():
            return values
    numbers = [[parse_number(cell, mark) for cell in cells] for cells in table]
    for (line, cells), parsed in zip(rows, numbers, strict=True):
        if None in parsed:
            column = columns[parsed.index(None)]
            raise KerfError(f"{sheet.place(line, column)}: {_fault(cells[column], is_input)}")
    return np.array(numbers)


def _fault(cell: str, is_input: bool) -> str:
    if cell.lower() in _MISSING:
        return f"the value is missing ({cell!r}). Fill or drop such rows."
    if readings(cell):
        return f"{cell} has another decimal mark than earlier numbers. Use one throughout."
    if is_input:
        return (
            f"{cell!r} is not a finite number. Correct it, drop the column, or give it as "
            "--label_column if it holds the labels."
        )
    return f"{cell!r} is not a finite number. If the labels are classes, give --class_names."
