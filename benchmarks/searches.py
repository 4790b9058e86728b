"""This table compares the searches at equal time, with no fine-tuning."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

from benchmarks.harness import Bench, Record
from benchmarks.subjects import resnet
from benchmarks.tables import Row, Table, TableColumn

_SEARCHES = ("ddpg", "sensitivity", "random", "tpe", "evolution")
_RESNET8, _RESNET20, _RESNET56 = (partial(resnet, depth) for depth in (8, 20, 56))
_SPARSE = {"learner": "weight-sparse", "sparsity": 0.9}


def _case(name: str, bench: Bench) -> Record:
    return {"case": name, "data": bench.given("data")}


def _row(
    name: str,
    title: str,
    model: Callable[[Bench], Record],
    flags: Record,
    seeds: int = 1,
    searches: Sequence[str] = _SEARCHES,
    scale: float = 100,
) -> Row:
    """A setting whose run takes over five minutes has one seed. `scale` multiplies the metric."""

    def measure(bench: Bench) -> Record:
        given = model(bench) | flags | {"finetune_steps": 0, "block_steps": 0}
        asked = ",".join(searches)
        runs = [
            bench.module(f"search-{name}-seed{seed}", "search_runs", given | {"seed": seed}, asked)
            for seed in bench.seeds[:seeds]
        ]
        figures = {search: [scale * run[search]["metric"] for run in runs] for search in searches}
        return figures | {"seconds": [run["ddpg"]["seconds"] for run in runs]}

    return Row(name, title, measure)


def _flops(share: float) -> Record:
    return {"learner": "channel-pruned", "keep_flops": share}


def _bits(average: float) -> Record:
    return {"learner": "mixed-quant", "activation_bits": 32, "average_bits": average}


_COLUMNS = {name: TableColumn(f"`{name}`", ".1f") for name in _SEARCHES}
_COLUMNS |= {"evolution": TableColumn("Evolution", ".1f")}
_COLUMNS |= {"seconds": TableColumn("Seconds, `ddpg`", ".0f", statistics.mean)}
_ROWS = [
    _row("sparse", "ResNet-8, 90% sparse", _RESNET8, _SPARSE, seeds=3),
    _row("channels", "ResNet-8, half the FLOPs", _RESNET8, _flops(0.5), seeds=3),
    _row("bits", "ResNet-8, 2.5 bits", _RESNET8, _bits(2.5), seeds=3),
    _row("resnet20", "ResNet-20, half the FLOPs", _RESNET20, _flops(0.5), seeds=3),
    _row("resnet56", "ResNet-56, 30% of the FLOPs", _RESNET56, _flops(0.3)),
    _row("mobilenet", "MobileNetV3-small, 3.5 bits", partial(_case, "mobilenet"), _bits(3.5)),
    _row("distilbert", "DistilBERT, 15% of the FLOPs", partial(_case, "distilbert"), _flops(0.15)),
    _row(
        "smollm",
        "SmolLM2-135M, 3 bits in groups: perplexity",
        partial(_case, "smollm"),
        _bits(3) | {"granularity": "bucket"},
        searches=("ddpg", "sensitivity"),
        scale=1,
    ),
]
TABLES = [Table("searches", "benchmarks", "Setting", _COLUMNS, _ROWS)]
