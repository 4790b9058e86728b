"""An option declares, converts and checks one setting, for the flags and the API alike."""

import dataclasses
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from kerf.core.errors import KerfError
from kerf.utils.text import suggestion


@dataclass(frozen=True)
class Range:
    low: float = -math.inf
    high: float = math.inf
    with_low: bool = True
    with_high: bool = True

    def __contains__(self, value: float) -> bool:
        above = value >= self.low if self.with_low else value > self.low
        below = value <= self.high if self.with_high else value < self.high
        return math.isfinite(value) and above and below

    def __str__(self) -> str:
        if self.low == -math.inf:
            return "a finite number"
        if self.high == math.inf:
            return f"{self.low:g} or more" if self.with_low else f"above {self.low:g}"
        low = f"{self.low:g}" if self.with_low else f"above {self.low:g}"
        return f"from {low} to {'' if self.with_high else 'below '}{self.high:.10g}"


@dataclass(frozen=True)
class Option:
    group: str
    kind: type
    help: str
    """This is a noun phrase: it follows the flag in --help, and 'is' in an error."""
    note: str = ""
    within: Range = dataclasses.field(default_factory=Range)
    choices: tuple[str, ...] = ()
    many: bool = False
    """The value is a comma-separated list."""
    one_or_many: bool = False
    """The value may be such a list. A lone value stays one."""
    parse: Callable[[str], str] = str
    """This turns the other spellings of a number into its digits."""

    def convert(self, name: str, value: Any) -> Any:
        """Return the value in its own type, from text or Python. Raise `KerfError` if it's bad."""
        if not (self.many or self.one_or_many):
            return self._convert_one(name, value)
        if isinstance(value, str):
            value = _items(value)
        items = value if isinstance(value, Iterable) else [value]
        values = tuple(self._convert_one(name, item) for item in items)
        return values[0] if self.one_or_many and len(values) == 1 else values

    def to_text(self, value: Any) -> str:
        """Return one line that `convert` reads back as this value."""
        if not isinstance(value, tuple):
            return " ".join(str(value).splitlines())
        items = list(map(str, value))
        text = ",".join(items)
        # A flagfile's reader takes off quotes around a value, and ends it at any line break.
        if _items(text) == items and text.isprintable() and not text.startswith(("'", '"')):
            return text
        return json.dumps(items, ensure_ascii=not text.isprintable())

    def _convert_one(self, name: str, value: Any) -> Any:
        lead = f"--{name} is {self.help}"
        if self.kind is bool:
            if not isinstance(value, bool):
                raise KerfError(f"--{name} is True or False; got {value!r}.")
            return value
        if self.kind is not str:
            return self._convert_number(lead, value)
        if self.many and isinstance(value, numbers.Integral):
            value = str(value)  # A column's place, or a class that is named by a number.
        if not isinstance(value, str | os.PathLike) or not os.fspath(value):
            raise KerfError(f"{lead}; got {value!r}.")
        text = os.fspath(value)
        if self.choices and text not in self.choices:
            raise KerfError(
                f"{lead}, one of {', '.join(self.choices)}; got {text!r}."
                + suggestion(text, self.choices)
            )
        return text

    def _convert_number(self, lead: str, value: Any) -> float:
        number = math.nan
        if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
            try:
                number = float(self.parse(value) if isinstance(value, str) else value)
            except ValueError:
                number = math.nan
        whole = self.kind is int
        if number in self.within and (not whole or number.is_integer()):
            return int(number) if whole else number
        hint = ""
        if self.within.high == 1:
            meant = _as_share(value)
            hint = f" Did you mean {meant:g}?" if meant in self.within else ""
        wanted = f"a whole number, {self.within}" if whole else str(self.within)
        raise KerfError(f"{lead}, {wanted}; got {value}.{hint}")


def _items(text: str) -> list[str]:
    """Split a list at its commas. Items that hold commas come as JSON: ["a, b", "c"]."""
    with suppress(ValueError):
        if text.lstrip().startswith("[") and all(isinstance(x, str) for x in json.loads(text)):
            return json.loads(text)
    return [item.strip() for item in text.split(",") if item.strip()]


def _as_share(value: Any) -> float:
    """Return what 75, '75%' or '0,75' would be as a share."""
    text = str(value).strip()
    try:
        number = float(text.rstrip("%").replace(",", "."))
    except ValueError:
        return math.nan
    return number / 100 if text.endswith("%") or number >= 2 else number


def bytes_from_text(text: str) -> str:
    """Return 45KB, 1.5 MiB or 45,000 as a whole number of bytes."""
    if re.fullmatch(r"\s*\d{1,3}(,\d{3})+\s*B?\s*", text):
        text = text.replace(",", "")
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmg])(i?))?b?\s*", text, re.IGNORECASE)
    if match is None or (match[2] is None and "." in match[1]):
        return text
    unit = (1024 if match[3] else 1000) ** " kmg".index((match[2] or " ").lower())
    return str(int(Decimal(match[1]) * unit))


def bits_from_text(text: str) -> str:
    names = {"float": "32", "float32": "32", "int16": "16", "int8": "8"}
    return names.get(text.strip().lower(), text)


def option(default: Any, group: str, kind: type, help: str, note: str = "", **rules: Any) -> Any:
    """Return a dataclass field that carries its `Option`."""
    spec = Option(group, kind, help, note, **rules)
    return dataclasses.field(default=default, metadata={"option": spec})
