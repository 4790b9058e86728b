"""KerasHub's pretrained models stand beside their peers, with no fine-tuning."""

import statistics
from functools import partial

from benchmarks.harness import Bench, Record
from benchmarks.tables import PEAK, Row, Table, TableColumn, by_seed

_LITERT = {"exports": "litert"}
_QUANTIZE = {"learner": "uniform-quant", **_LITERT}
_AUTO = {"learner": "auto", **_LITERT}
_PRUNE = {"learner": "channel-pruned", "keep_flops": 0.35, **_LITERT}
_RUNS: dict[str, tuple[str, Record]] = {
    "distilbert-8": ("8 bits", _QUANTIZE),
    "peer-distilbert-stock": ("The stock converter, dynamic range", {}),
    "peer-distilbert-keras_int8": ("Keras's `quantize`, in memory", {}),
    "distilbert-flops": ("`--keep_flops 0.35`", _PRUNE),
    "distilbert-auto": ("`auto --max_bytes 20MB`", _AUTO | {"max_bytes": "20MB"}),
    "gpt2-8": ("8 bits", _QUANTIZE),
    "gpt2-4": ("4 bits in groups of 64", _QUANTIZE | {"weight_bits": 4, "granularity": "bucket"}),
    "peer-gpt2-keras_gptq": ("Keras's GPTQ, the same groups, in memory", {}),
}
_QUICK = {"distilbert-8"}
"""Kerf's other runs take about five minutes or more, so they have one seed."""
_TITLES = {
    "distilbert": "DistilBERT, SST-2 accuracy",
    "gpt2": "GPT-2, WikiText-2 perplexity",
}


def _run(name: str, seed: int, bench: Bench) -> Record:
    *_, case, peer = name.split("-")
    flags, data = _RUNS[name][1], bench.given("data")
    given = ("hub_cases", flags | {"seed": seed}, case) if flags else ("hub_peers", peer)
    return bench.module(f"hub-{name}-seed{seed}", *given, data)


def _original(name: str, bench: Bench) -> Record:
    """Every run of Kerf also measures the original, and its float file."""
    run = _run(name, 0, bench)
    size = run["files"]["litert"]["bytes_before"]
    return {"metric": _scale(name) * run["before"]["metric"], "mb": size / 1e6, "time": 1.0}


def _compressed(name: str, bench: Bench) -> Record:
    if name not in _QUICK:
        return _figures(name, _run(name, 0, bench))
    return by_seed([_figures(name, _run(name, seed, bench)) for seed in bench.seeds])


def _figures(name: str, run: Record) -> Record:
    (file,) = run["files"].values()
    found = {"metric": _scale(name) * file["metric"], "mb": file["bytes"] / 1e6}
    if "latency_ms" in file:
        found["time"] = file["latency_ms"] / file["latency_ms_before"]
    if "run_gb" in run:
        found["peak_gb"] = run["run_gb"]
    return found | {"minutes": run["run_seconds"] / 60}


def _scale(name: str) -> int:
    return 1 if "gpt2" in name else 100


def _rows() -> list[Row]:
    rows = []
    for case, title in _TITLES.items():
        names = [name for name in _RUNS if case in name.split("-")]
        rows.append(Row(case, f"**{title}**", partial(_original, names[0])))
        rows += [Row(name, _RUNS[name][0], partial(_compressed, name)) for name in names]
    return rows


_COLUMNS = {
    "metric": TableColumn("Metric", ".2f"),
    "mb": TableColumn("MB", ".1f", max),
    "time": TableColumn("Time", ".2f", statistics.mean),
}
_COLUMNS |= {"minutes": TableColumn("Minutes", ".1f", statistics.mean), "peak_gb": PEAK}
TABLES = [Table("hub", "pretrained", "Run", _COLUMNS, _rows())]
