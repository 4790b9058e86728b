"""These tables compare the searches, with no fine-tuning."""

import statistics
from collections.abc import Callable
from functools import partial

from benchmarks.harness import Bench, Record
from benchmarks.subjects import resnet, words
from benchmarks.tables import Row, Table, TableColumn

Setting = tuple[str, Callable[[Bench], Record], Record]
"""A setting has a title, a model with its data, and flags."""

_RESNET8, _RESNET20 = partial(resnet, 8), partial(resnet, 20)
_SPARSE, _PRUNED = {"learner": "weight-sparse"}, {"learner": "channel-pruned"}
_JOINT = {"learner": "auto", "deploy": "packed", "activation_bits": 32}
_BITS = {"learner": "mixed-quant", "average_bits": 2.5, "activation_bits": 32}
_SINGLE: dict[str, Setting] = {
    "sparse": ("ResNet-8, 90% sparse", _RESNET8, _SPARSE | {"sparsity": 0.9}),
    "channels": ("ResNet-8, half the FLOPs", _RESNET8, _PRUNED | {"keep_flops": 0.5}),
    "bits": ("ResNet-8, 2.5 bits", _RESNET8, _BITS),
    "resnet20": ("ResNet-20, half the FLOPs", _RESNET20, _PRUNED | {"keep_flops": 0.5}),
}
_WORDS_SPARSE: Setting = ("Word model, 95% sparse", words, _SPARSE | {"sparsity": 0.95})
_BUDGETS: dict[str, Setting] = {
    "resnet8-95": ("ResNet-8, 95% sparse", _RESNET8, _SPARSE | {"sparsity": 0.95}),
    "words-85": ("Word model, 85% sparse", words, _SPARSE | {"sparsity": 0.85}),
    "words-95": _WORDS_SPARSE,
}
_WHERE_SUMS_FAIL: dict[str, Setting] = {
    "resnet8": ("ResNet-8, `auto` to 14 KB", _RESNET8, _JOINT | {"max_bytes": 14_000}),
    "words": ("Word model, `auto` to 12 KB", words, _JOINT | {"max_bytes": 12_000}),
    "blocks": ("Word model, 15% of the FLOPs", words, _PRUNED | {"keep_flops": 0.15}),
    "ram": ("ResNet-8, 30 KB of RAM", _RESNET8, _PRUNED | {"deploy": "micro", "max_ram": 30_000}),
}
_SEARCHES: dict[str, Record] = {
    **{name: {"search": name} for name in ("uniform", "global", "sensitivity", "random", "tpe")},
    "index": {"ddpg_state": "index"},
    "ddpg": {},
}
_TITLES = {name: f"`{name}`" for name in _SEARCHES} | {"index": "`--ddpg_state index`"}
_MIXES = (0.0, 0.5, 0.98, 1.0)


def _runs(bench: Bench, name: str, setting: Setting, searches: Record) -> list[Record]:
    flags = setting[1](bench) | setting[2] | {"finetune_steps": 0}
    return [
        bench.module(f"search-{name}-seed{seed}", "search_runs", flags | {"seed": seed}, searches)
        for seed in bench.seeds
    ]


def _in_every_setting(search: str, bench: Bench) -> Record:
    asked = {search: _SEARCHES[search]}
    return {
        key: [run[search]["accuracy"] for run in _runs(bench, f"{search}-{key}", setting, asked)]
        for key, setting in _SINGLE.items()
    }


def _side_by_side(key: str, setting: Setting, searches: Record, bench: Bench) -> Record:
    runs = _runs(bench, key, setting, searches)
    seconds = {f"{name}_seconds": [run[name]["seconds"] for run in runs] for name in searches}
    return {name: [run[name]["accuracy"] for run in runs] for name in searches} | seconds


def _compared(name: str, settings: dict[str, Setting], searches: Record, timed: list[str]) -> Table:
    columns = {key: TableColumn(_TITLES[key], ".1f") for key in searches}
    columns |= {
        f"{x}_seconds": TableColumn(f"CPU s, {_TITLES[x]}", ".0f", statistics.mean) for x in timed
    }
    rows = [
        Row(key, setting[0], partial(_side_by_side, f"{name}-{key}", setting, searches))
        for key, setting in settings.items()
    ]
    return Table(name, "benchmarks", "Setting", columns, rows)


def _mixes(state: str, bench: Bench) -> Record:
    shared = {"ddpg_state": state, "rollouts": 100, "judged_by": "divergence"}
    asked = {str(mix): shared | {"ddpg_return_mix": mix} for mix in _MIXES}
    runs = _runs(bench, f"mix-{state}", _WORDS_SPARSE, asked)
    return {mix: [run[mix]["divergence"] for run in runs] for mix in asked}


_AS_LONG = {name: {"search": name, "as_long_as": "ddpg"} for name in ("random", "tpe")}
TABLES = [
    Table(
        "searches",
        "benchmarks",
        "Search",
        {key: TableColumn(setting[0], ".1f") for key, setting in _SINGLE.items()},
        [Row(name, _TITLES[name], partial(_in_every_setting, name)) for name in _SEARCHES],
    ),
    _compared(
        "budgets",
        _BUDGETS,
        {name: _SEARCHES[name] for name in ("ddpg", "global", "sensitivity", "index")},
        ["ddpg", "index"],
    ),
    _compared(
        "joint",
        _WHERE_SUMS_FAIL,
        {"ddpg": {}, "sensitivity": _SEARCHES["sensitivity"], **_AS_LONG},
        ["ddpg", "sensitivity"],
    ),
    Table(
        "return-mix",
        "benchmarks",
        "`--ddpg_state`",
        {str(mix): TableColumn(f"Mix {mix:g}", ".2f") for mix in _MIXES},
        [Row(state, f"`{state}`", partial(_mixes, state)) for state in ("portable", "index")],
    ),
]
