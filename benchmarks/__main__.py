"""Runs the benchmark suites and prints their tables. An interrupted run resumes."""

import argparse
from pathlib import Path

from benchmarks import channels, memory, quantization, scores, searches, sparsity
from benchmarks.harness import Bench

SUITES = {
    "sparsity": sparsity.table,
    "schedules": sparsity.schedules,
    "channels": channels.table,
    "coverage": channels.coverage,
    "quantization": quantization.table,
    "quantization-peers": quantization.peers,
    "quantization-hard": quantization.hard_cases,
    "scores": scores.table,
    "searches": searches.table,
    "memory": memory.table,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"{', '.join(SUITES)}; all by default")
    parser.add_argument("--models", type=Path, required=True, help="the folder of trained models")
    parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10 as a .npz")
    parser.add_argument("--results", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, 11), metavar="N")
    parser.add_argument("--only", nargs="+", default=(), help="parts of the names of runs to make")
    given = parser.parse_args()
    for path in (given.models, given.cifar10):
        if not path.exists():
            parser.error(f"{path} doesn't exist; docs/benchmarks.md says what it should hold")
    if unknown := set(given.suites) - set(SUITES):
        parser.error(f"the suites are {', '.join(SUITES)}; got {', '.join(unknown)}")
    paths = (path.resolve() for path in (given.models, given.cifar10, given.results))
    models, cifar10, results = paths
    bench = Bench(models, cifar10, results, range(given.seeds), given.only)
    for name in given.suites or SUITES:
        print(f"## {name}\n\n{SUITES[name](bench)}\n", flush=True)


if __name__ == "__main__":
    main()
