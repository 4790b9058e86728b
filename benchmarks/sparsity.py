"""`weight-sparse` stands beside tfmot's pruning. Each side writes a Keras file and measures it."""

from functools import partial

from benchmarks import own_loop
from benchmarks.harness import Bench, Record, of_file
from benchmarks.subjects import STEPS, peer_figures, resnet
from benchmarks.tables import ACCURACY, FIT_SECONDS, PEAK, SECONDS, Row, Table, TableColumn

_RATES = (0.003, 0.01)
_OWN_LOOP = {"sparsity": 0.9, "exports": "keras"}


def _kerf(sparsity: float, bench: Bench) -> Record:
    flags = {"sparsity": sparsity, "finetune_steps": STEPS, "exports": "keras"}
    return of_file(bench.over_seeds(f"sparse-{sparsity}", resnet(8, bench) | flags), "keras")


def _tfmot(sparsity: float, bench: Bench) -> Record:
    return peer_figures(bench, "tfmot_pruning", [sparsity, STEPS], _RATES)


TABLES = [
    Table(
        "sparsity",
        "benchmarks",
        "ResNet-8, 90% sparse, 1,400 steps",
        {
            "accuracy": ACCURACY,
            "seconds": SECONDS,
            "fit_seconds": FIT_SECONDS,
            "peak_gb": PEAK,
            "settings": TableColumn("Settings"),
        },
        [
            Row("kerf-90", "Kerf", partial(_kerf, 0.9)),
            Row("fit-90", "Kerf, plain `fit`", partial(own_loop.figures, "sparse", _OWN_LOOP)),
            Row("tfmot-90", "tfmot", partial(_tfmot, 0.9)),
        ],
    )
]
