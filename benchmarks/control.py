"""These rows are for a user's own evaluation, a server's own signatures, and `kerf compare`."""

from functools import partial

from benchmarks.harness import Bench, Record
from benchmarks.tables import SECONDS, Row, Table, TableColumn

_JUDGED: dict[str, tuple[str, Record]] = {
    "detector": ("coco_map", {"max_drop": 1, "custom_objects": "benchmarks.detector"}),
    "segmenter": ("mean_iou", {"keep_latency": 0.5}),
}


def _judged(name: str, bench: Bench) -> Record:
    function, flags = _JUDGED[name]
    bench.module(f"control-{name}", name, lasting=True)
    given = {"model": bench.results / f"control-{name}/model.keras", "learner": "auto"}
    given |= {"dataset": f"benchmarks.{name}:data", "evaluate": f"benchmarks.{name}:{function}"}
    runs = bench.over_seeds(f"control-{name}", given | flags)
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
    Row("detector", "Detector, COCO mAP, `--max_drop 1`", partial(_judged, "detector")),
    Row("segmenter", "U-Net, mean IoU, `--keep_latency 0.5`", partial(_judged, "segmenter")),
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
TABLES = [
    Table("control", "control", "Run of `auto`", _COLUMNS, _ROWS),
    Table("compare", "control", "Top-1", _WORST, [Row("mobilenet", "MobileNetV3-small", _worst)]),
]
