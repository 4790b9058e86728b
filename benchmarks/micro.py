"""TFLite Micro and Ethos-U files stand beside MLPerf Tiny's own, and the stock converter's."""

from functools import partial

from benchmarks.harness import Bench, Record
from benchmarks.subjects import resnet
from benchmarks.tables import ACCURACY, BYTES, Row, Table, TableColumn

_MODELS = {
    "images": ("Image classification", "resnet8_cifar10.h5"),
    "keywords": ("Keyword spotting", "kws_dscnn"),
    "wake-words": ("Visual wake words", "mobilenet_vww.h5"),
    "anomalies": ("Anomaly detection", "autoencoder_toycar.h5"),
}


def _figures(runs: list[Record], target: str) -> Record:
    files, size = (
        [run["files"][target] for run in runs],
        "flash_bytes" if target == "ethos-u" else "bytes",
    )
    keys = {"bytes": size, "ram": "ram_bytes", "cycles": "cycles"}
    found = {name: [file[key] for file in files] for name, key in keys.items() if key in files[0]}
    if "metric" in files[0]:
        found["accuracy"] = [100 * file["metric"] for file in files]
    if "seconds" in runs[0]:
        found["minutes"] = [run["wall_seconds"] / 60 for run in runs]
    return found


def _reference(target: str, bench: Bench) -> Record:
    run = bench.module("micro-reference", "micro_peers", "reference", bench.given("models"))
    file = bench.given("models") / "resnet8_cifar10_int8.tflite"
    tested = bench.module("micro-reference-test", "litert_files", file, bench.given("cifar10"))
    return _figures([run], target) | {"accuracy": 100 * tested["accuracy"]}


def _resnet8(name: str, target: str, **flags: object) -> Row:
    def measure(bench: Bench) -> Record:
        given = {"learner": "auto", "deploy": target, "exports": target, **flags}
        return _figures(bench.over_seeds(f"micro-{name}", resnet(8, bench) | given), target)

    return Row(name, f"`{' '.join(f'--{flag} {value}' for flag, value in flags.items())}`", measure)


def _keywords(bench: Bench) -> Record:
    given = ("keywords", bench.given("data"))
    return bench.module("micro-keywords", "micro_peers", *given, lasting=True)


def _stock_keywords(bench: Bench) -> Record:
    figures = _figures([_keywords(bench)], "micro")
    return figures | {"accuracy": figures["accuracy"][0]}


def _smaller_keywords(bench: Bench) -> Record:
    file, folder = _keywords(bench)["files"]["micro"], bench.results / "micro-keywords"
    flags = {"model": folder / "model.keras", "dataset": folder / "data.npz", "exports": "micro"}
    flags |= {"max_bytes": file["bytes"] // 2, "max_ram": int(0.7 * file["ram_bytes"])}
    return _figures(bench.over_seeds("micro-audio", flags | {"learner": "auto"}), "micro")


def _arena(file: str, bench: Bench) -> Record:
    found: Record = bench.module("micro-arenas", "micro_peers", "arenas", bench.given("models"))
    return dict(found[file])


TABLES = [
    Table(
        "micro",
        "microcontrollers",
        "Run",
        {
            "accuracy": ACCURACY,
            "bytes": BYTES,
            "ram": TableColumn("RAM", ",.0f", max),
            "cycles": TableColumn("Cycles", ",.0f", max),
            "minutes": TableColumn("Minutes", ".0f", max),
        },
        [
            Row(
                "reference",
                "**TFLite Micro**: MLPerf Tiny's ResNet-8",
                partial(_reference, "micro"),
            ),
            _resnet8("resnet8", "micro", max_bytes=40_000, max_ram=32_000, finetune_steps=4000),
            Row("stock-keywords", "**A keyword net**, by the stock converter", _stock_keywords),
            Row("keywords", "Half of its bytes and 0.7 of its RAM", _smaller_keywords),
            Row("npu", "**Ethos-U55**: MLPerf Tiny's ResNet-8", partial(_reference, "ethos-u")),
            _resnet8("cycles", "ethos-u", keep_latency=0.78),
        ],
    ),
    Table(
        "arenas",
        "microcontrollers",
        "Model",
        {
            "stock_ram": TableColumn("Stock arena", ","),
            "ram": TableColumn("Kerf's", ","),
            "stock_bytes": TableColumn("Stock bytes", ","),
            "bytes": TableColumn("Kerf's", ","),
        },
        [Row(name, title, partial(_arena, file)) for name, (title, file) in _MODELS.items()],
    ),
]
