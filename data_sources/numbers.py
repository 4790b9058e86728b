"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import math
import re

_GROUPING = " '\u00a0\u202f\u2019"
_WORDS = {"true": 1.0, "false": 0.0}
_FORMS = {
    mark: re.compile(
        rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:[{other}{_GROUPING}]\d{{3}})+)(?:[{mark}]\d*)?"
        r"(?:[eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def parse_number(cell: str, mark: str) -> float | None:
    """The finite number that a cell holds if `mark` is the decimal mark."""
    text = cell.strip().replace("\u2212", "-")
    if not _FORMS[mark].fullmatch(text):
        return _WORDS.get(text.lower())
    try:
        number = float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def readings(cell: str) -> dict[str, float]:
    """By decimal mark, the numbers that a cell could be."""
    return {mark: value for mark in ".," if (value := parse_number(cell, mark)) is not None}
