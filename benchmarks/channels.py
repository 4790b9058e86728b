"""`channel-pruned`: accuracy and speed at half the FLOPs, and the architectures that it takes."""

import statistics
from dataclasses import replace
from functools import partial

from benchmarks.harness import Bench, Record, cost, of_file
from benchmarks.subjects import STEPS, resnet
from benchmarks.tables import ACCURACY, PEAK, SECONDS, Row, Table, TableColumn
from benchmarks.zoo import APPLICATIONS, OTHERS

_HALF: Record = {"learner": "channel-pruned", "keep_flops": 0.5, "exports": "litert"}
_INDEX: Record = {"ddpg_state": "index"}
_L1: Record = {"channel_criterion": "l1", "search": "uniform", "channel_multiple": 1}


def _pruned(name: str, title: str, depth: int, steps: int, more: Record) -> Row:
    def measure(bench: Bench) -> Record:
        bench = replace(bench, seeds=[0]) if steps else bench  # It takes over ten minutes.
        flags = resnet(depth, bench) | _HALF | more | {"finetune_steps": steps}
        runs = bench.over_seeds(f"channels-{name}", flags)
        files = [run["files"]["litert"] for run in runs]
        times = [file["latency_ms"] / file["latency_ms_before"] for file in files]
        return of_file(runs, "litert") | {"time": times}

    return Row(name, title, measure)


def _covered(name: str, bench: Bench) -> Record:
    run = bench.module(f"coverage-{name}", "zoo", name)
    flops = run["after"]["flops"] / run["before"]["flops"]
    return {"groups": len(run["stages"][0]["units"]), "flops": flops, **cost([run])}


TABLES = [
    Table(
        "channels",
        "benchmarks",
        "Half the FLOPs",
        {
            "accuracy": ACCURACY,
            "time": TableColumn("Time left", ".2f", statistics.mean),
            "seconds": SECONDS,
        },
        [
            _pruned("20", "**ResNet-20**", 20, 0, _INDEX),
            _pruned("l1-20", "Uniform L1", 20, 0, _L1),
            _pruned("20-tuned", "**ResNet-20, 1,400 steps**", 20, STEPS, _INDEX),
            _pruned("l1-20-tuned", "Uniform L1", 20, STEPS, _L1),
        ],
    ),
    Table(
        "coverage",
        "benchmarks",
        "Model",
        {
            "groups": TableColumn("Groups"),
            "flops": TableColumn("FLOPs left", ".3f"),
            "seconds": SECONDS,
            "peak_gb": PEAK,
        },
        [
            Row(
                name.lower(),
                f"{name}, {APPLICATIONS[name]} px" if name in APPLICATIONS else name,
                partial(_covered, name),
            )
            for name in (*APPLICATIONS, *OTHERS)
        ],
    ),
]
