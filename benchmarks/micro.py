"""This suite measures TFLite Micro and Ethos-U files, beside MLPerf Tiny's own."""

from benchmarks.harness import Bench, Record, accuracy, markdown, spread
from benchmarks.subjects import RESNET8

_RUNS: dict[str, Record] = {
    "micro-resnet8": {
        "deploy": "micro",
        "max_bytes": 40_000,
        "max_ram": 32_000,
        "finetune_steps": 7000,
        "distill_weight": 0.15,
    },
    "micro-flash": {"deploy": "ethos-u", "max_bytes": "28KiB"},
    "micro-cycles": {"deploy": "ethos-u", "keep_latency": 0.78},
}
_HEADER = ["Run", "Accuracy", "Bytes", "RAM", "Cycles", "Minutes"]
_MODELS = {
    "resnet8_cifar10.h5": "Image classification",
    "kws_dscnn": "Keyword spotting",
    "mobilenet_vww.h5": "Visual wake words",
    "autoencoder_toycar.h5": "Anomaly detection",
}


def _row(title: str, runs: list[Record], target: str) -> list[str]:
    files = [run["files"][target] for run in runs]
    size = "flash_bytes" if target == "ethos-u" else "bytes"
    most = [max((f.get(key, 0) for f in files), default=0) for key in (size, "ram_bytes", "cycles")]
    minutes = [run["wall_seconds"] / 60 for run in runs if "seconds" in run]
    figures = (f"{each:,}" if each else "" for each in most)
    scores = spread([accuracy(run, target) for run in runs]) if "metric" in files[0] else ""
    return [title, scores, *figures, f"{max(minutes):.0f}" if minutes else ""]


def table(bench: Bench) -> str:
    """A ResNet-8 run takes over ten minutes, so it has one seed."""
    rows = []
    reference = bench.module("micro-reference", "micro_peers", {}, "reference", bench.models)
    for target in ("micro", "ethos-u"):
        rows += (
            [_row(f"MLPerf Tiny's ResNet-8, `{target}`", [reference], target)] if reference else []
        )
        for name, flags in (item for item in _RUNS.items() if item[1]["deploy"] == target):
            if run := bench.kerf(name, RESNET8, learner="auto", exports=target, **flags):
                command = " ".join(f"--{flag} {value}" for flag, value in flags.items())
                rows.append(_row(f"`{command}`", [run], target))
    return markdown(_HEADER, rows + (_audio(bench) if bench.data else []))


def _audio(bench: Bench) -> list[list[str]]:
    """The budgets are half of the stock file's bytes and 0.7 of its arena."""
    stock = bench.module("micro-keywords", "micro_peers", {}, "keywords", bench.data)
    if stock is None:
        return []
    file, folder = stock["files"]["micro"], bench.results / "micro-keywords"
    budgets = {"max_bytes": file["bytes"] // 2, "max_ram": int(0.7 * file["ram_bytes"])}
    flags = {"learner": "auto", "dataset": folder / "data.npz", "exports": "micro", **budgets}
    runs = bench.over_seeds("micro-audio", folder / "model.keras", **flags)
    title = f"A keyword net ({100 * stock['float']:.2f} as floats), by the stock converter"
    command = " ".join(f"--{flag} {value}" for flag, value in budgets.items())
    return [_row(title, [stock], "micro"), *([_row(f"`{command}`", runs, "micro")] if runs else [])]


def arenas(bench: Bench) -> str:
    found = bench.module("micro-arenas", "micro_peers", {}, "arenas", bench.models) or {}
    keys = ("stock_ram", "ram", "stock_bytes", "bytes")
    rows = [
        [title, *(f"{found[name][key]:,}" for key in keys)]
        for name, title in _MODELS.items()
        if name in found
    ]
    return markdown(["Model", "Stock arena", "Kerf's", "Stock bytes", "Kerf's"], rows)
