"""This table compares the ways of choosing which channels go."""

from functools import partial

from benchmarks.harness import Bench, Record, of_file
from benchmarks.subjects import resnet
from benchmarks.tables import ACCURACY, SECONDS, Row, Table

_FLAGS = {"learner": "channel-pruned", "search": "uniform", "finetune_steps": 0}


def _pruned(criterion: str, bench: Bench) -> Record:
    flags = resnet(8, bench) | _FLAGS | {"channel_criterion": criterion}
    return of_file(bench.over_seeds(f"criterion-{criterion}", flags), "litert")


_ROWS = [Row(x, f"`{x}`", partial(_pruned, x)) for x in ("reconstruction", "lasso", "l1")]
_COLUMNS = {"accuracy": ACCURACY, "seconds": SECONDS}
TABLES = [Table("criteria", "benchmarks", "ResNet-8, half the FLOPs", _COLUMNS, _ROWS)]
