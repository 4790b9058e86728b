"""This table shows the architectures that `channel-pruned` takes."""

from functools import partial

from benchmarks.harness import Bench, Record, cost
from benchmarks.tables import PEAK, SECONDS, Row, Table, TableColumn
from benchmarks.zoo import APPLICATIONS, OTHERS


def _covered(name: str, bench: Bench) -> Record:
    run = bench.module(f"coverage-{name}", "zoo", name)
    flops = run["after"]["flops"] / run["before"]["flops"]
    return {"groups": len(run["stages"][0]["units"]), "flops": flops, **cost([run])}


TABLES = [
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
