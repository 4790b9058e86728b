"""This measures tables or single rows. With --write it stores them and rewrites the docs."""

import argparse
import sys
from pathlib import Path

from benchmarks import pages
from benchmarks.harness import Bench, Failed
from benchmarks.suites import TABLES
from benchmarks.tables import Row, Table
from kerf.utils.text import suggestion

_FOLDERS = {
    "models": "the folder of trained models",
    "cifar10": "CIFAR-10 as a .npz",
    "data": "the folder of text, photos and audio",
}


def _rows() -> dict[str, tuple[Table, Row]]:
    return {f"{x.name}/{row.name}": (x, row) for x in TABLES.values() for row in x.rows}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="TABLE[/ROW]", help="with none, they are listed"
    )
    for flag, meaning in _FOLDERS.items():
        parser.add_argument(f"--{flag}", type=lambda text: Path(text).resolve(), help=meaning)
    parser.add_argument("--results", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, 11), metavar="N")
    parser.add_argument("--write", action="store_true", help="update the records and the docs")
    given = parser.parse_args()
    for path in (getattr(given, flag) for flag in _FOLDERS):
        if path and not path.exists():
            parser.error(f"{path} doesn't exist; docs/benchmarks.md says what it should hold")
    known = [*TABLES, *_rows()]
    for name in (name for name in given.names if name not in known):
        parser.error(f"there is no table or row {name}.{suggestion(name, known)}")
    return given


def main() -> int:
    given, failed = _arguments(), False
    folders = {flag: getattr(given, flag) for flag in _FOLDERS}
    bench = Bench(folders, given.results.resolve(), range(given.seeds))
    for name, (table, row) in _rows().items():
        if not (given.names or given.write):
            print(f"{name:<36}{row.title}")
        if {name, table.name} & set(given.names):
            try:
                record = table.measured(row, bench)
            except Failed as error:
                print(f"{name} failed: {error}.", file=sys.stderr)
                failed = True
                continue
            print(table.text({row.name: record}), end="\n\n", flush=True)
            if given.write:
                table.store(row.name, record)
    if given.write:
        pages.write()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
