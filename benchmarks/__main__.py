"""This runs the suites, prints their tables and draws the plots. An interrupted run resumes."""

import argparse
import re
from pathlib import Path

from benchmarks import (
    ablation,
    automatic,
    channels,
    hub,
    large,
    memory,
    micro,
    plots,
    quantization,
    runtimes,
    scores,
    searches,
    serving,
    sparsity,
    speed,
)
from benchmarks.harness import ROOT, Bench
from kerf.utils.files import atomic

MAIN = {
    "scores": scores.table,
    "searches": searches.table,
    "ablation": ablation.table,
    "sparsity": sparsity.table,
    "race": sparsity.race_table,
    "speed": speed.table,
    "sweep": automatic.sweep,
}
SUITES = {
    **MAIN,
    "auto": automatic.table,
    "schedules": sparsity.schedules,
    "channels": channels.table,
    "coverage": channels.coverage,
    "quantization": quantization.table,
    "quantization-peers": quantization.peers,
    "quantization-hard": quantization.hard_cases,
    "memory": memory.table,
    "large": large.table,
    "hub": hub.table,
    "serving": serving.table,
    "micro": micro.table,
    "arenas": micro.arenas,
    "runtimes": runtimes.table,
}
_QUICK = ("scores", "searches", "sparsity", "speed")
_OWN_PAGES = {
    "serving": "serving",
    "hub": "pretrained",
    "micro": "microcontrollers",
    "arenas": "microcontrollers",
    "runtimes": "quantization",
}
_PAGE = ROOT / "docs/benchmarks.md"


def with_table(page: str, name: str, table: str) -> str:
    """Replace what lies between a suite's two marks."""
    marks = rf"(<!-- {re.escape(name)} -->\n).*?(<!-- end -->)"
    return re.sub(marks, lambda found: f"{found[1]}{table}\n{found[2]}", page, flags=re.DOTALL)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"all, or any of {', '.join(SUITES)}; by default up to sweep"
    )
    parser.add_argument("--models", type=Path, required=True, help="the folder of trained models")
    parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10 as a .npz")
    parser.add_argument("--data", type=Path, help="the folder of text, photos and audio")
    parser.add_argument("--results", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, 11), metavar="N")
    parser.add_argument("--only", nargs="+", default=(), help="parts of the names of runs to make")
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--write", action="store_true", help="update docs/benchmarks.md and its plots"
    )
    form.add_argument("--quick", action="store_true", help="one seed and far less work")
    given = parser.parse_args()
    for path in (given.models, given.cifar10):
        if not path.exists():
            parser.error(f"{path} doesn't exist; docs/benchmarks.md says what it should hold")
    if unknown := set(given.suites) - {"all", *SUITES}:
        parser.error(f"the suites are {', '.join(SUITES)}; got {', '.join(unknown)}")
    return given


def main() -> None:
    given = _arguments()
    results = (given.results / "quick" if given.quick else given.results).resolve()
    seeds = range(1 if given.quick else given.seeds)
    folders, data = (given.models.resolve(), given.cifar10.resolve(), results), given.data
    bench = Bench(*folders, seeds, given.only, given.quick, data and data.resolve())
    names = SUITES if "all" in given.suites else given.suites or (_QUICK if given.quick else MAIN)
    for name in names:
        table = SUITES[name](bench)
        print(f"## {name}\n\n{table}\n", flush=True)
        if given.write:
            path = _PAGE.with_stem(_OWN_PAGES.get(name, _PAGE.stem))
            page = with_table(path.read_text("utf-8"), name, table)
            with atomic(path) as draft:
                draft.write_text(page, "utf-8")
    if set(MAIN) <= set(names):
        plots.draw(bench, _PAGE.with_suffix(".png") if given.write else results / "plots.png")


if __name__ == "__main__":
    main()
