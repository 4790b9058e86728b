"""`auto` stands beside Kerf's own best chain."""

from benchmarks.harness import Bench, Record, of_file
from benchmarks.subjects import resnet
from benchmarks.tables import ACCURACY, BYTES, SECONDS, Row, Table, TableColumn

_PACKED: Record = {"deploy": "packed", "exports": "packed", "max_bytes": 20_000}
_CHAINS: list[Record] = [
    {"learner": "weight-sparse,mixed-quant", "sparsity": 0.5},
    {"learner": "weight-sparse,mixed-quant", "sparsity": 0.7},
    {"learner": "channel-pruned,weight-sparse,mixed-quant", "keep_params": 0.8, "sparsity": 0.6},
]


def _auto(bench: Bench) -> Record:
    flags = resnet(8, bench) | _PACKED | {"learner": "auto", "finetune_steps": 0}
    return of_file(bench.over_seeds("auto-packed", flags), "packed")


def _best_chain(bench: Bench) -> Record:
    """It is the one that stays closest to the original on validation samples, after one step."""
    flags = resnet(8, bench) | _PACKED
    trials = [
        bench.kerf(f"chain-trial{index}", flags | chain | {"finetune_steps": 1})
        for index, chain in enumerate(_CHAINS)
    ]
    divergences = [trial["recovery"]["divergence_before"] for trial in trials]
    best = _CHAINS[divergences.index(min(divergences))]
    runs = bench.over_seeds("chain", flags | best | {"finetune_steps": 0})
    settings = " ".join(f"--{flag} {value}" for flag, value in best.items())
    return of_file(runs, "packed") | {"settings": f"`{settings}`"}


TABLES = [
    Table(
        "auto",
        "benchmarks",
        "ResNet-8",
        {
            "accuracy": ACCURACY,
            "bytes": BYTES,
            "seconds": SECONDS,
            "settings": TableColumn("Settings"),
        },
        [
            Row("packed", "`auto`, a `model.kerf` of 20 KB", _auto),
            Row("chain", "Kerf's best chain, the same", _best_chain),
        ],
    )
]
