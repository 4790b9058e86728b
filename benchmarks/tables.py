"""A table's rows are measured one by one, and benchmarks/results keeps each row's record."""

import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import packages_distributions, version
from typing import Any, NamedTuple

from benchmarks.harness import ROOT, Bench, Record, commit, processor
from kerf.core.plan import read_document
from kerf.utils.files import atomic

RESULTS = ROOT / "benchmarks/results"
_FORMAT, _VERSION = "kerf-benchmark", 1


class TableColumn(NamedTuple):
    """A figure is a text, a number, or a list with one for each seed."""

    heading: str
    form: str = ""
    over_seeds: Callable[[Sequence[float]], float] | None = None
    """Without it, the cell has the mean and the standard deviation."""

    def cell(self, figure: Any) -> str:
        if isinstance(figure, list) and self.over_seeds:
            figure = self.over_seeds(figure)
        if isinstance(figure, list) and len(figure) == 1:
            return format(figure[0], self.form)
        if isinstance(figure, list):
            return f"{mean(figure):{self.form}} ± {statistics.stdev(figure):{self.form}}"
        return figure if isinstance(figure, str) else format(figure, self.form)


ACCURACY = TableColumn("Accuracy", ".2f")
BYTES = TableColumn("Bytes", ",.0f", max)
SECONDS = TableColumn("Seconds", ".0f", statistics.mean)
FIT_SECONDS = TableColumn("Seconds in `fit`", ".0f", statistics.mean)
PEAK = TableColumn("Peak GB", ".1f", max)


def mean(figure: Any) -> float:
    return float(statistics.mean(figure) if isinstance(figure, list) else figure)


def by_seed(each: Sequence[Record]) -> Record:
    """Turn each seed's figures into a list for each figure."""
    return {key: [figures[key] for figures in each] for key in each[0]}


class Row(NamedTuple):
    name: str
    title: str
    measure: Callable[[Bench], Record]
    """This returns the figures, by the keys of the columns."""


@dataclass(frozen=True)
class Table:
    name: str
    page: str
    """This page of the docs shows it."""
    heading: str
    columns: Mapping[str, TableColumn]
    rows: Sequence[Row]

    def records(self) -> dict[str, Record]:
        path = RESULTS / f"{self.name}.json"
        return read_document(path, "table", _FORMAT, _VERSION)["rows"] if path.is_file() else {}

    def measured(self, row: Row, bench: Bench) -> Record:
        bench.runs.clear()
        figures = json.loads(json.dumps(row.measure(bench)), parse_float=_shortened)
        paths = [f"--{x} {x.upper()}" for x in bench.folders if x.upper() in " ".join(bench.runs)]
        seeds = [] if len(bench.seeds) == 3 else [f"--seeds {len(bench.seeds)}"]
        command = " ".join([f"python -m benchmarks {self.name}/{row.name}", *paths, *seeds])
        release = version(packages_distributions()["tensorflow"][0])  # It may be tensorflow-cpu.
        machine = f"{processor()}, under TensorFlow {release}"
        origin = {"command": command, "commit": commit(), "processor": machine}
        return origin | {"figures": figures, "runs": list(dict.fromkeys(bench.runs))}

    def store(self, name: str, record: Record) -> None:
        records = self.records() | {name: record}
        rows = {row.name: records[row.name] for row in self.rows if row.name in records}
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(each)}" for key, each in rows.items())
        start = f'{{"format": "{_FORMAT}", "version": {_VERSION}, "rows": {{'
        with atomic(RESULTS / f"{self.name}.json") as draft:
            draft.write_text(f"{start}\n{lines}\n}}}}\n", "utf-8")

    def text(self, records: Mapping[str, Record]) -> str:
        """Show the rows that have a record, and say which processors measured them."""
        shown = [(row.title, records[row.name]) for row in self.rows if row.name in records]
        used = {key for _, record in shown for key in record["figures"]}
        columns = {key: column for key, column in self.columns.items() if key in used}
        processors = list(dict.fromkeys(record["processor"] for _, record in shown))
        marks = {
            name: f"<sup>{i}</sup>" * (len(processors) > 1) for i, name in enumerate(processors, 1)
        }
        rows = [
            [
                title + " (one seed)" * _has_one_seed(record) + marks[record["processor"]],
                *(x.cell(record["figures"].get(key, "")) for key, x in columns.items()),
            ]
            for title, record in shown
        ]
        where = "; ".join(mark + name for name, mark in marks.items())
        table = markdown([self.heading, *(x.heading for x in columns.values())], rows)
        return f"{table}\n\nMeasured on {where}."


def _has_one_seed(record: Record) -> bool:
    times = (record["figures"].get(key) for key in ("seconds", "minutes"))
    return any(isinstance(each, list) and len(each) == 1 for each in times)


def _shortened(text: str) -> float:
    return float(f"{float(text):.6g}")


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
