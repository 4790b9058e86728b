"""Each measurement runs in a process of its own, and is kept so that a row resumes."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from kerf.utils.files import atomic
from kerf.utils.onednn import cpu_flags

ROOT = Path(__file__).resolve().parent.parent
Record = dict[str, Any]
_EXTENSIONS = {"avx512_bf16": "AVX-512 and bfloat16", "avx512_vnni": "AVX-512 VNNI"}
_EXTENSIONS |= {"avx512f": "AVX-512", "avx2": "AVX2"}


class Failed(Exception):
    pass


@cache
def commit() -> str:
    """Name the last commit that changed any code. It ends in a plus if the code differs now."""

    def git(*arguments: str) -> str:
        command = ["git", *arguments, "--", "*.py", "rl_agents"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()

    return git("log", "-1", "--format=%h") + "+" * bool(git("status", "--porcelain"))


def processor() -> str:
    """Name the processor, its widest vector instructions, and the cores that a run may use."""
    if sys.platform != "linux":
        return f"{platform.processor()}, {os.cpu_count()} cores"
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    widest = [f" with {title}" for flag, title in _EXTENSIONS.items() if flag in cpu_flags()]
    name, cores = (
        "".join([*(names or [platform.machine()])[:1], *widest[:1]]),
        os.sched_getaffinity(0),
    )
    return f"{name}, {'one core' if len(cores) == 1 else f'{len(cores)} cores'}"


@dataclass(frozen=True)
class Bench:
    folders: dict[str, Path | None]
    """These are by the flags that gave them: models, cifar10 and data."""
    results: Path
    seeds: Sequence[int]
    runs: list[str] = field(default_factory=list)
    """Each measurement adds its command, with the flags' names in place of the user's paths."""

    def given(self, flag: str) -> Path:
        if (path := self.folders[flag]) is None:
            raise Failed(f"it needs --{flag}; docs/benchmarks.md says what that holds")
        return path

    def measure(
        self, name: str, command: Callable[[Path], Sequence[object]], lasting: bool = False
    ) -> Record:
        """Run a command that writes report.json into the folder that it is given.

        The result is used again until the code changes, or for good if it is `lasting`.
        """
        stored, folder = self.results / f"{name}.json", self.results / name
        arguments = [str(each) for each in command(folder)]
        text = " ".join(["python", *arguments]).replace(str(self.results), "RESULTS")
        for flag, path in self.folders.items():
            text = text.replace(str(path), flag.upper()) if path else text
        self.runs.append(text)
        if stored.is_file():
            earlier = json.loads(stored.read_text("utf-8"))
            if earlier["run"] == text and (lasting or earlier["commit"] == commit()):
                return earlier
        print(f"running {name}", file=sys.stderr, flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        start = time.perf_counter()
        with (self.results / f"{name}.log").open("w") as log:
            child = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=log, stderr=log)
            _, status, usage = os.wait4(child.pid, 0)
        # 3 and 4 are results that miss a budget, which are results to publish.
        if os.waitstatus_to_exitcode(status) not in (0, 3, 4):
            raise Failed(f"see {log.name}")
        record = json.loads((folder / "report.json").read_text("utf-8"))
        record |= {"run": text, "commit": commit(), "wall_seconds": time.perf_counter() - start}
        record["peak_gb"] = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        with atomic(stored) as draft:
            draft.write_text(json.dumps(record), "utf-8")
        return record

    def kerf(self, name: str, flags: Record) -> Record:
        """Run the command line once."""
        arguments = [f"--{flag}={value}" for flag, value in flags.items()]
        return self.measure(
            name, lambda out: ["main.py", *arguments, f"--output_dir={out}", "--overwrite"]
        )

    def module(self, name: str, module: str, *given: object, lasting: bool = False) -> Record:
        """Run a module here, which takes a table of flags as JSON, and its folder last."""
        texts = [json.dumps(x, default=str) if isinstance(x, dict) else x for x in given]
        return self.measure(name, lambda out: ["-m", f"benchmarks.{module}", *texts, out], lasting)

    def over_seeds(self, name: str, flags: Record) -> list[Record]:
        return [self.kerf(f"{name}-seed{seed}", flags | {"seed": seed}) for seed in self.seeds]


def of_file(runs: Sequence[Record], file: str) -> Record:
    """Return each run's accuracy in percent and bytes, from this exported file, and its cost."""
    files = [run["files"][file] for run in runs]
    figures = {"accuracy": [100 * x["metric"] for x in files], "bytes": [x["bytes"] for x in files]}
    return figures | cost(runs)


def cost(runs: Sequence[Record]) -> Record:
    keys = {"seconds": "wall_seconds", "peak_gb": "peak_gb", "fit_seconds": "fit_seconds"}
    return {name: [run[key] for run in runs] for name, key in keys.items() if key in runs[0]}
