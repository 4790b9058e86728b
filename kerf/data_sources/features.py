"""This module decides which columns of a table feed which inputs and outputs of a model."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from kerf.core.data import TEXT, TEXT_PAIR, Port
from kerf.core.errors import KerfError
from kerf.utils.console import Console
from kerf.utils.text import gist, suggestion

_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(u?u?id|index|idx|key|row|no\.?|#))|.*[a-z]I[dD]")
_AMOUNT = r"[+-]?\d[\d.,' ]*"
_WITH_UNIT = re.compile(
    rf"-?([A-Z]{{0,2}}[$€£¥₹]|[A-Z]{{3}} ) ?{_AMOUNT}[kKM]?|{_AMOUNT}([$€£¥₹%]|°?[^\W\d]{{1,3}})"
)

ColumnOrders = dict[frozenset[str], list[str]]
"""For each set of columns that make one array, this is their order in the first table read."""


class MissingColumnError(KerfError):
    """A table has no column of the name that is needed."""


class ColumnGroup(NamedTuple):
    """A group is the columns that make one input or one label."""

    name: str
    columns: list[int]
    is_text: bool = False


def plain_name(name: str) -> str:
    """Return a name without the case, spaces and dashes that people vary."""
    return re.sub(r"[\s_\-]+", "", unicodedata.normalize("NFKC", name).casefold())


def has_unit(text: str) -> bool:
    """Tell whether this is a number with a currency sign or a unit, such as $1000 or 12 kg."""
    return bool(_WITH_UNIT.fullmatch(text))


@dataclass(frozen=True)
class Header:
    """A header names the columns of a .csv file or a DataFrame, by their position."""

    title: str
    names: Mapping[int, str]
    orders: ColumnOrders

    def find_labels(self, given: Sequence[str]) -> list[int]:
        """Return the columns that --label_column gives by name or by place."""
        everywhere = list(self.names)
        if len(given) > 1 and self._named(",".join(given), everywhere) is not None:
            given = [",".join(given)]
        found = []
        for name in given:
            column = self._named(name, everywhere)
            is_place = re.fullmatch(r"-?[1-9]\d*", name) and abs(int(name)) <= len(everywhere)
            if column is None and not is_place:
                listed = self._listed(everywhere) if any(self.names.values()) else "no header"
                raise MissingColumnError(
                    "--label_column is a column's name, or its place from 1 (-1 is the last), and "
                    f"{self.title} has no {name!r}. It has {listed}."
                    + suggestion(name, filter(None, self.names.values()))
                )
            found.append(everywhere[int(name) - (int(name) > 0)] if column is None else column)
        return found

    def label_groups(self, columns: list[int], outputs: Sequence[Port]) -> list[ColumnGroup]:
        """Give each output its column, by name or in order, or else make them all one label."""
        columns = self._in_first_order(columns)
        if len(outputs) > 1 and columns:
            named = self._matches(outputs, columns)
            if len(named) == len(columns):
                return [ColumnGroup(port.name, [column]) for port, column in named.items()]
            if len(columns) == len(outputs):
                return [ColumnGroup(str(index), [column]) for index, column in enumerate(columns)]
        return [ColumnGroup("", columns)] if columns else []

    def input_groups(
        self, columns: list[int], inputs: Sequence[Port], has_labels: bool, console: Console
    ) -> list[ColumnGroup]:
        """Give each input of one value the column of its name. One more may take all the rest."""
        if not inputs:
            return [ColumnGroup("", self._in_first_order(columns))]
        if list(inputs) == [TEXT] and self._matches([TEXT_PAIR], columns):
            inputs = [TEXT, TEXT_PAIR]
        named = self._matches([port for port in inputs if _width(port) == 1], columns)
        groups = [ColumnGroup(port.name, [column], port.is_text) for port, column in named.items()]
        rest = [column for column in columns if column not in named.values()]
        unnamed = [port for port in inputs if port not in named]
        if not unnamed:
            if rest:
                title = PurePath(self.title).name  # A warning goes into the report.
                console.warn(f"These columns of {title} are not used: {self._listed(rest)}.")
            return groups
        port = unnamed[0]
        if len(unnamed) > 1 or (_width(port) == 1 != len(rest) and (named or port.is_text)):
            raise MissingColumnError(
                f"The model's inputs take the columns of their own names, and {self.title} has "
                f"none for {gist(', '.join(repr(port.alias) for port in unnamed))}. It has "
                f"{self._listed(columns)}.{suggestion(port.alias, (self.names[c] for c in rest))}"
            )
        if not rest or _width(port) not in (None, len(rest)):
            raise self._wrong_width(port, rest, has_labels)
        return [*groups, ColumnGroup(port.name, self._in_first_order(rest), port.is_text)]

    def _in_first_order(self, columns: list[int]) -> list[int]:
        """Put the columns in the order that the training table has them in."""
        places = {self.names[column]: column for column in columns}
        if len(places) < len(columns):
            return columns
        return [places[name] for name in self.orders.setdefault(frozenset(places), list(places))]

    def _wrong_width(self, port: Port, columns: list[int], has_labels: bool) -> KerfError:
        spare = len(columns) - (_width(port) or 1)
        identifiers = [c for c in columns if _IDENTIFIER.fullmatch(self.names[c])]
        fixes = []
        if spare > 0 and identifiers:
            fixes.append(f"Remove {self._listed(identifiers)}, if that only identifies the rows.")
        if spare > len(identifiers) and not has_labels:
            fixes.append("If one column holds the labels, give --label_column.")
        return KerfError(
            f"The model's input {port.name!r} takes samples of shape {port.shape}, and "
            f"{self.title} has {len(columns)} columns for it: {self._listed(columns)}. "
            + (" ".join(fixes) or "Give just the columns that the model was trained on.")
        )

    def _matches(self, ports: Sequence[Port], columns: Sequence[int]) -> dict[Port, int]:
        found = ((port, self._named(port.alias, columns)) for port in ports)
        return {port: column for port, column in found if column is not None}

    def _named(self, name: str, columns: Sequence[int]) -> int | None:
        titled = [column for column in columns if self.names[column]]
        hits = [column for column in titled if self.names[column] == name]
        hits = hits or [c for c in titled if plain_name(self.names[c]) == plain_name(name)]
        if len(hits) > 1:
            raise KerfError(f"{self.title} has {len(hits)} columns named {name!r}. Rename them.")
        return hits[0] if hits else None

    def _listed(self, columns: Sequence[int]) -> str:
        names = [self.names[column] or f"column {column + 1}" for column in columns]
        return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "") or "none"


def _width(port: Port) -> int | None:
    """Return the number of values in one sample, if the model fixes it."""
    return math.prod(size or 0 for size in port.shape) or None
