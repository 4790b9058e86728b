"""Each measurement runs in a process of its own, and is kept so that a suite resumes."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kerf.utils.files import atomic

ROOT = Path(__file__).resolve().parent.parent
Record = dict[str, Any]


@dataclass(frozen=True)
class Bench:
    models: Path
    cifar10: Path
    results: Path
    seeds: Sequence[int]
    only: Sequence[str] = ()
    """If given, only the measurements whose names contain one of these are run."""
    quick: bool = False
    """With far fewer roll-outs, steps and settings, this only checks that it all runs."""
    data: Path | None = None
    """This folder has the text, the photos and the recordings."""

    def measure(self, name: str, command: Callable[[Path], Sequence[object]]) -> Record | None:
        """Run a command that writes report.json into the folder that it is given."""
        stored, folder = self.results / f"{name}.json", self.results / name
        if not stored.is_file():
            if self.only and not any(part in name for part in self.only):
                return None
            print(f"running {name}", file=sys.stderr, flush=True)
            folder.mkdir(parents=True, exist_ok=True)
            start = time.perf_counter()
            with (self.results / f"{name}.log").open("w") as log:
                arguments = [sys.executable, *map(str, command(folder))]
                child = subprocess.Popen(arguments, cwd=ROOT, stdout=log, stderr=log)
                _, status, usage = os.wait4(child.pid, 0)
            # 3 is a result that misses its budget, which is a result to publish.
            if os.waitstatus_to_exitcode(status) not in (0, 3):
                print(f"{name} failed; see {log.name}", file=sys.stderr, flush=True)
                return None
            record = json.loads((folder / "report.json").read_text("utf-8"))
            record["wall_seconds"] = time.perf_counter() - start
            record["peak_gb"] = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
            with atomic(stored) as draft:
                draft.write_text(json.dumps(record), "utf-8")
        return json.loads(stored.read_text("utf-8"))

    def kerf(self, name: str, model: str | Path, **flags: object) -> Record | None:
        """Run the command line once. The data is CIFAR-10 unless `dataset` says otherwise."""
        given = {"model": self.models / model, "dataset": self.cifar10, **flags}
        arguments = [f"--{flag}={value}" for flag, value in given.items()]
        return self.measure(
            name, lambda out: ["main.py", *arguments, f"--output_dir={out}", "--overwrite"]
        )

    def module(self, name: str, module: str, flags: Record, *more: object) -> Record | None:
        """Run a module here that takes Kerf's flags as JSON, and its folder last."""
        text = json.dumps(flags, default=str)
        return self.measure(name, lambda out: ["-m", f"benchmarks.{module}", text, *more, out])

    def over_seeds(self, name: str, model: str | Path, **flags: object) -> list[Record]:
        runs = [self.kerf(f"{name}-seed{s}", model, seed=s, **flags) for s in self.seeds]
        return [run for run in runs if run]


def accuracy(record: Record, file: str = "litert") -> float:
    """Return the exported file's accuracy, in percent."""
    return 100 * record["files"][file]["metric"]


def latency_share(record: Record) -> float:
    return record["files"]["litert"]["latency_ms"] / record["files"]["litert"]["latency_ms_before"]


def spread(values: Sequence[float], digits: int = 2) -> str:
    """Return the mean and the standard deviation, and the count of runs if it isn't three."""
    if not values:
        return "not run"
    if len(values) == 1:
        return f"{values[0]:.{digits}f} (one seed)"
    note = "" if len(values) == 3 else f" ({len(values)} seeds)"
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}{note}"


def cost(records: Sequence[Record]) -> list[str]:
    """Return the mean seconds of the whole process, and the highest peak of memory in GB."""
    if not records:
        return ["", ""]
    seconds = statistics.mean(record["wall_seconds"] for record in records)
    return [f"{seconds:.0f}", f"{max(record['peak_gb'] for record in records):.1f}"]


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
