"""These rows are for --max_drop, --evaluate, a server's own signatures, and `kerf compare`."""

from statistics import median

from benchmarks.harness import Bench, Record
from benchmarks.tables import SECONDS, Row, Table, TableColumn

_DETECTOR = {"dataset": "benchmarks.detector:data", "evaluate": "benchmarks.detector:coco_map"}
_DETECTOR |= {"custom_objects": "benchmarks.detector", "learner": "auto", "max_drop": "1"}


def _detector(bench: Bench) -> Record:
    """A run takes over five minutes, so it has one seed."""
    bench.module("control-detector", "detector", lasting=True)
    model = bench.results / "control-detector/model.keras"
    runs = [bench.kerf("control-detector-auto", {"model": model, **_DETECTOR})]
    files = [run["files"]["litert"] for run in runs]
    return {
        "before": 100 * runs[0]["before"]["metric"],
        "after": [100 * file["metric"] for file in files],
        "bytes": [file["bytes"] / file["bytes_before"] for file in files],
        "time": [file["latency_ms"] / file["latency_ms_before"] for file in files],
        "seconds": [run["wall_seconds"] for run in runs],
    }


def _census(bench: Bench) -> Record:
    data = bench.given("data")
    runs = [bench.module(f"control-census{seed}", "census", seed, data) for seed in bench.seeds]
    keys = ("after", "agreement", "bytes", "seconds")
    return {"before": runs[0]["before"], **{key: [run[key] for run in runs] for key in keys}}


def _drops(bench: Bench) -> Record:
    run = bench.module("drops", "max_drop")
    spent, sizes = ([each[key] for each in run["runs"].values()] for key in ("budget", "bytes"))
    return {
        "held": f"{sum(share <= 1 for share in spent)} of {len(spent)}",
        "usual": spent,
        "most": max(spent),
        "bytes": f"{min(sizes):.0%} to {max(sizes):.0%}",
        "minutes": run["wall_seconds"] / 60,
    }


def _worst(bench: Bench) -> Record:
    run = bench.module("control-worst", "worst_tensors", bench.given("data"))
    return {key: run[key] for key in _WORST}


_COLUMNS = {
    "before": TableColumn("Before", ".1f"),
    "after": TableColumn("After", ".1f"),
    "agreement": TableColumn("Same class", ".1f"),
    "bytes": TableColumn("Share of the bytes", ".2f", max),
    "time": TableColumn("Share of the time", ".2f", max),
    "seconds": SECONDS,
}
_ROWS = [
    Row("detector", "Detector, COCO mAP, `--max_drop 1`", _detector),
    Row("census", "Adult from `tf.Example`, accuracy, `--max_bytes` at a third", _census),
]
_WORST = {
    "original": TableColumn("Original", ".1f"),
    "stock": TableColumn("Stock int8", ".1f"),
    "none": TableColumn("No tensor float", ".1f"),
    "worst": TableColumn("The ten worst float", ".1f"),
    "random": TableColumn("Ten at random, best of five", ".1f", max),
    "seconds": TableColumn("Seconds to find them", ".0f"),
}
_DROPS = {
    "held": TableColumn("Within the budget"),
    "usual": TableColumn("Of the budget, median", ".0%", median),
    "most": TableColumn("At most", ".0%"),
    "bytes": TableColumn("Of the bytes"),
    "minutes": TableColumn("Minutes in all", ".1f"),
}
TABLES = [
    Table("drops", "auto", "Drop on the test split", _DROPS, [Row("tasks", "Ten tasks", _drops)]),
    Table("control", "control", "Run of `auto`", _COLUMNS, _ROWS),
    Table("compare", "control", "Top-1", _WORST, [Row("mobilenet", "MobileNetV3-small", _worst)]),
]
