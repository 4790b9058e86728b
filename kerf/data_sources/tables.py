"""This module reads a .csv file into the model's inputs and labels."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kerf.core.column import Column
from kerf.core.data import ModelPorts
from kerf.core.errors import KerfError
from kerf.data_sources.features import (
    ColumnGroup,
    ColumnOrders,
    Header,
    MissingColumnError,
    has_unit,
)
from kerf.data_sources.numbers import are_numbers, parse_numbers
from kerf.data_sources.options import DataOptions
from kerf.data_sources.sheet import Rows, Sheet
from kerf.data_sources.spool import Spool
from kerf.utils.arrays import Array
from kerf.utils.console import Console

_MISSING = ("", "?", "-", "na", "n/a", "#n/a", "nan", "null")


def read_table(
    path: Path, options: DataOptions, ports: ModelPorts, orders: ColumnOrders, console: Console
) -> tuple[dict[str, Column], dict[str, Column]]:
    """Return the table's inputs and its labels, each by name."""
    names = [*(port.alias for port in ports.inputs), *options.label_column]
    has_text = any(port.is_text for port in ports.inputs)
    sheet = Sheet(path, options.encoding, names if has_text else None)
    _, (first, *_) = next(sheet.chunks())
    header = Header(str(path), {column: sheet.name(column) for column in sheet.columns}, orders)
    try:
        label_columns = header.find_labels(options.label_column)
        features = _features(sheet, label_columns, console)
        inputs = header.input_groups(features, ports.inputs, bool(label_columns), console)
    except MissingColumnError:
        sheet.check_header()
        raise
    labels = [
        group._replace(is_text=_is_class(first[group.columns], options.class_names))
        for group in header.label_groups(label_columns, ports.outputs)
    ]
    mark = sheet.decimal_mark([c for g in (*inputs, *labels) if not g.is_text for c in g.columns])
    input_spools, label_spools = ([Spool(str(path)) for _ in side] for side in (inputs, labels))
    for rows in console.track(sheet.chunks(), "read"):
        for group, spool in zip(inputs, input_spools, strict=True):
            spool.add(_input_values(sheet, rows, group, mark))
        for group, spool in zip(labels, label_spools, strict=True):
            spool.add(_label_values(sheet, rows, group, mark, options.class_names))
    return _columns(inputs, input_spools), _columns(labels, label_spools)


def _features(sheet: Sheet, label_columns: list[int], console: Console) -> list[int]:
    features = [column for column in sheet.columns if column not in label_columns]
    if sheet.header and features and re.fullmatch(r"|Unnamed: 0", sheet.name(features[0])):
        console.warn(
            f"The first column of {sheet.path.name} has no name, so it is taken for row numbers."
        )
        features.pop(0)
    if not features:
        raise KerfError(f"{sheet.path} has no column besides its labels. Is the separator unusual?")
    return features


def _columns(groups: Sequence[ColumnGroup], spools: Sequence[Spool]) -> dict[str, Column]:
    columns = {group.name: spool.column() for group, spool in zip(groups, spools, strict=True)}
    return {name: replace(x, stripped=x) if x.is_text else x for name, x in columns.items()}


def _is_class(cells: Array, classes: Sequence[str]) -> bool:
    return len(cells) == 1 and (cells[0] in classes or not are_numbers(cells)[0])


def _input_values(sheet: Sheet, rows: Rows, group: ColumnGroup, mark: str) -> Array:
    if group.is_text:
        return sheet.cells(rows, group.columns)
    fix = "Correct it, drop the column, or give it as --label_column if it holds the labels."
    return _numbers(sheet, rows, group.columns, mark, fix)


def _label_values(
    sheet: Sheet, rows: Rows, group: ColumnGroup, mark: str, classes: Sequence[str]
) -> Array:
    if not group.is_text:
        fix = "If the labels are classes, give --class_names."
        return _numbers(sheet, rows, group.columns, mark, fix)
    (column,), cells = group.columns, sheet.cells(rows, group.columns)[:, 0]
    for line, cell in zip(rows[0], cells, strict=True):
        if cell.lower() in _MISSING and cell not in classes:
            raise KerfError(
                f"{sheet.place(line, column)}: the label is missing ({cell!r}). Fill or drop "
                "such rows; if that is a class, list it in --class_names."
            )
    return cells


def _numbers(sheet: Sheet, rows: Rows, columns: list[int], mark: str, fix: str) -> Array:
    lines, cells = rows[0], sheet.cells(rows, columns)
    values = parse_numbers(cells, mark)
    for row, at in np.argwhere(np.isnan(values)):
        raise KerfError(f"{sheet.place(lines[row], columns[at])}: {_fault(cells[row, at], fix)}")
    return values


def _fault(cell: str, fix: str) -> str:
    if cell.lower() in _MISSING:
        return f"the value is missing ({cell!r}). Fill or drop such rows."
    if are_numbers(np.array([cell], object))[0]:
        return f"{cell} has another decimal mark than earlier numbers. Use one throughout."
    if has_unit(cell):
        return f"{cell!r} has a currency sign or a unit. Save the column as plain numbers."
    return f"{cell!r} is not a finite number. {fix}"
