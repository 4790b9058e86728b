"""This module reads a .csv file: the label columns, and all the others as one input."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kerf.core.column import Column
from kerf.core.errors import KerfError
from kerf.data_sources.numbers import are_numbers, parse_numbers
from kerf.data_sources.options import DataOptions
from kerf.data_sources.sheet import Sheet
from kerf.data_sources.spool import Spool
from kerf.utils.arrays import Array
from kerf.utils.console import Console
from kerf.utils.text import suggestion

_MISSING = ("", "?", "-", "na", "n/a", "#n/a", "nan", "null")


def read_table(
    path: Path, options: DataOptions, outputs: int, console: Console
) -> dict[str, Column]:
    """Return the table under a .npz file's names, with one label or one for each output."""
    sheet = Sheet(path)
    labels = _label_columns(sheet, options.label_column)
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
    _, (first, *_) = next(sheet.chunks())
    named = {c for c in labels if not are_numbers(first[[c]]) or first[c] in options.class_names}
    named = {group[0] for group in groups.values() if len(group) == 1} & named
    mark = sheet.decimal_mark([c for c in (*features, *labels) if c not in named])
    spools = {name: Spool(str(path)) for name in groups}
    for lines, table in console.track(sheet.chunks(), "read"):
        for name, columns in groups.items():
            cells, is_text = table[:, columns], columns[0] in named
            values = cells[:, 0] if is_text else parse_numbers(cells, mark)
            bad = _missing(cells, options.class_names) if is_text else np.isnan(values)
            for row, at in np.argwhere(bad):
                fault = _fault(cells[row, at], is_text, name == "x_train")
                raise KerfError(f"{sheet.place(lines[row], columns[at])}: {fault}")
            spools[name].add(values)
    return {name: spool.column() for name, spool in spools.items()}


def _plain(name: str) -> str:
    return re.sub(r"[\s_\-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _label_columns(sheet: Sheet, given: Sequence[str]) -> list[int]:
    names = {column: sheet.name(column) for column in sheet.columns}
    if _plain(joined := ",".join(given)) in {_plain(n) for n in names.values() if "," in n}:
        given = [joined]
    found = []
    for name in given:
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


def _missing(cells: Array, classes: Sequence[str]) -> Array:
    return np.vectorize(lambda cell: cell.lower() in _MISSING and cell not in classes)(cells)


def _fault(cell: str, is_class: bool, is_input: bool) -> str:
    if is_class:
        return (
            f"the label is missing ({cell!r}). Fill or drop such rows; if that is a class, list "
            "it in --class_names."
        )
    if cell.lower() in _MISSING:
        return f"the value is missing ({cell!r}). Fill or drop such rows."
    if are_numbers(np.array([cell], object)):
        return f"{cell} has another decimal mark than earlier numbers. Use one throughout."
    if is_input:
        return (
            f"{cell!r} is not a finite number. Correct it, drop the column, or give it as "
            "--label_column if it holds the labels."
        )
    return f"{cell!r} is not a finite number. If the labels are classes, give --class_names."
