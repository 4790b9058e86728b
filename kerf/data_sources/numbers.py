"""This module parses numbers as spreadsheets write them, with a decimal point or a comma.

The `thousands` option of pandas drops its separator wherever it stands, and so reads 1,5 as 15.
"""

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from kerf.utils.arrays import Array

_SPELLINGS = {"true": "1", "false": "0"}


def parse_numbers(cells: Array, mark: str) -> Array:
    """Return each cell's finite number if `mark` is the decimal mark, and NaN where it has none."""
    # Most tables are plain, and NumPy reads those many times as fast.
    if not re.search(rf"[^\d{mark}eE+-]", "".join(cells.flat)):
        with suppress(ValueError):
            return np.asarray_chkfinite(cells.astype(float))
    thousands = f"[{'.,'.replace(mark, '')} '\u00a0\u202f\u2019]"
    digits = rf"(?:\d*|[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+)"
    form = re.compile(rf"[+-]?(?=[{mark}]?\d){digits}(?:[{mark}]\d*)?(?:e[+-]?\d+)?")
    # Cells repeat in most tables, so each distinct one is parsed once.
    codes, distinct = pd.factorize(cells.ravel())
    text = pd.Series(distinct, dtype=object).str.lower().str.replace("\u2212", "-")
    text = text.replace(_SPELLINGS).astype(object)
    text = text.where(text.str.fullmatch(form), "nan").str.replace(thousands, "", regex=True)
    values = text.str.replace(",", ".").to_numpy(float)
    return np.where(np.isfinite(values), values, np.nan)[codes].reshape(cells.shape)


def are_numbers(cells: Array) -> Array:
    """Tell for each cell whether it holds a number under either decimal mark."""
    return ~(np.isnan(parse_numbers(cells, ".")) & np.isnan(parse_numbers(cells, ",")))
