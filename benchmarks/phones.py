"""The nets that go on phones stand beside the converters, with no fine-tuning."""

import json
import statistics
import subprocess
import sys
from functools import partial

from benchmarks.harness import ROOT, Bench, Record
from benchmarks.tables import BYTES, PEAK, Row, Table, TableColumn, by_seed

_QUANTIZE = {"learner": "uniform-quant"}
_RUNS: dict[str, tuple[str, Record]] = {
    "mobilenet-8": ("8 bits", _QUANTIZE),
    "mobilenet-auto": ("`auto --max_bytes 2MB`", {"learner": "auto", "max_bytes": "2MB"}),
    "efficientnet-8": ("8 bits", _QUANTIZE),
    "resnet18-4": ("4 bits", _QUANTIZE | {"weight_bits": 4}),
    "app-8": ("8 bits", _QUANTIZE),
}
_SLOW = {"mobilenet-auto"}
"""These take over five minutes, so they have one seed."""
_PEERS = {
    "int8": "The stock converter, calibrated",
    "dynamic": "The stock converter, dynamic range",
}
_PEERS |= {f"edge{bits}": f"ai-edge-quantizer, {bits} bits" for bits in (8, 4)}
_CASES = {
    "mobilenet": ("MobileNetV3-small", "int8 dynamic edge8 edge4"),
    "efficientnet": ("EfficientNet-B0", "int8 dynamic edge8"),
    "resnet18": ("ResNet-18", "int8 dynamic edge4"),
    "app": ("`keras.applications.MobileNetV3Small` with a new head", "int8 dynamic edge8"),
}


def _app(bench: Bench) -> Record:
    return bench.module("phones-app", "phone_app", bench.given("data"), lasting=True)


def _run(name: str, seed: int, bench: Bench) -> Record:
    case, app = name.split("-")[0], bench.results / "phones-app"
    folder, flags = f"phones-{name}-seed{seed}", _RUNS[name][1] | {"seed": seed}
    if case != "app":
        return bench.module(folder, "hub_cases", flags, case, bench.given("data"))
    _app(bench)
    return bench.kerf(folder, {"model": app / "model.keras", "dataset": app / "photos"} | flags)


def _original(name: str, bench: Bench) -> Record:
    run = _run(name, 0, bench)
    size = run["files"]["litert"]["bytes_before"]
    return {"accuracy": 100 * run["before"]["metric"], "bytes": size, "time": 1.0}


def _compressed(name: str, bench: Bench) -> Record:
    seeds = bench.seeds[:1] if name in _SLOW else bench.seeds
    runs = [_run(name, seed, bench) for seed in seeds]
    gpu = "{taken} of {ops}".format(**runs[0]["files"]["litert"]["gpu_delegate"])
    return by_seed([*map(_figures, runs)]) | {"gpu": gpu}


def _figures(run: Record) -> Record:
    file = run["files"]["litert"]
    (likeness,) = file["likeness"].values()
    return {
        "accuracy": 100 * file["metric"],
        "agreement": 100 * likeness["agreement"],
        "bytes": file["bytes"],
        "time": file["latency_ms"] / file["latency_ms_before"],
        "minutes": run["wall_seconds"] / 60,
        "peak_gb": run.get("run_gb", run["peak_gb"]),
    }


def _in_mediapipe(bench: Bench) -> Record:
    truth, _ = _app(bench)["names"], _compressed("app-8", bench)
    files = ["phones-app/test.npy", *(f"phones-app-8-seed{x}/model.tflite" for x in bench.seeds)]
    paths = [str(bench.results / x) for x in files]
    command = [sys.executable, "-m", "benchmarks.in_mediapipe", *paths]
    answers = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    right = (sum(a == b for a, b in zip(names, truth, strict=True)) for names in answers)
    return {"accuracy": [100 * count / len(truth) for count in right]}


def _peer(case: str, peer: str, bench: Bench) -> Record:
    given = _app(bench) and bench.results / "phones-app" if case == "app" else case
    return bench.module(f"phones-{case}-peers", "phone_peers", given, bench.given("data"))[peer]


def _rows() -> list[Row]:
    rows = []
    for case, (title, peers) in _CASES.items():
        names = [name for name in _RUNS if name.startswith(case)]
        rows.append(Row(case, f"**{title}**", partial(_original, names[0])))
        rows += [Row(name, _RUNS[name][0], partial(_compressed, name)) for name in names]
        if case == "app":
            rows.append(Row("app-mediapipe", "The same files, in MediaPipe", _in_mediapipe))
        rows += [Row(f"{case}-{x}", _PEERS[x], partial(_peer, case, x)) for x in peers.split()]
    return rows


_COLUMNS = {
    "accuracy": TableColumn("Top-1", ".1f"),
    "agreement": TableColumn("Agreement", ".1f"),
    "bytes": BYTES,
    "time": TableColumn("Time", ".2f", statistics.mean),
    "gpu": TableColumn("Ops for the GPU"),
    "minutes": TableColumn("Minutes", ".1f", statistics.mean),
    "peak_gb": PEAK,
    "recipe": TableColumn("Best recipe"),
}
TABLES = [Table("phones", "phones", "Run", _COLUMNS, _rows())]
