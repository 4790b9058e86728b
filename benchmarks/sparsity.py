"""`weight-sparse` stands beside tfmot's pruning. Each side writes a Keras file and measures it."""

from functools import partial

from benchmarks.harness import Bench, Record, of_file
from benchmarks.subjects import STEPS, peer_figures, resnet
from benchmarks.tables import ACCURACY, PEAK, SECONDS, Column, Row, Table

_RATES = (0.003, 0.01)


def _kerf(sparsity: float, bench: Bench) -> Record:
    flags = {"sparsity": sparsity, "finetune_steps": STEPS, "exports": "keras"}
    return of_file(bench.over_seeds(f"sparse-{sparsity}", resnet(8, bench) | flags), "keras")


def _tfmot(sparsity: float, bench: Bench) -> Record:
    return peer_figures(bench, "tfmot_pruning", [sparsity, STEPS], _RATES)


TABLES = [
    Table(
        "sparsity",
        "benchmarks",
        "ResNet-8, 1,400 steps",
        {"accuracy": ACCURACY, "seconds": SECONDS, "peak_gb": PEAK, "settings": Column("Settings")},
        [
            Row(
                f"{name.lower()}-{100 * share:.0f}",
                f"{share:.0%} sparse, {name}",
                partial(run, share),
            )
            for share in (0.75, 0.9)
            for name, run in (("Kerf", _kerf), ("tfmot", _tfmot))
        ],
    )
]
