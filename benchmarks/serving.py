"""Each form of the SavedModel against the original as stock `model.export` writes it.

Usage: python -m benchmarks.serving FLAGS_AS_JSON OUT_FOLDER. The flags hold `forms` to write, or
`folders` to time.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Record
from benchmarks.subjects import resnet
from benchmarks.tables import ACCURACY, SECONDS, Row, Table, TableColumn
from kerf.utils.arrays import Array
from kerf.utils.files import size_on_disk

_STOCK = "stock"
_FORMS = ("portable", "low-memory", "x86", "litert")
_RUNS: dict[str, Record] = {
    "original": {"learner": "full-prec"},
    "75% sparse": {"learner": "weight-sparse", "sparsity": 0.75},
    "half the FLOPs": {"learner": "channel-pruned", "keep_flops": 0.5},
    "low rank, half the weights": {"learner": "low-rank", "keep_params": 0.5},
    "4-bit codebook": {"learner": "non-uniform-quant"},
    "8 bits": {"learner": "uniform-quant", "forms": _FORMS},
    "90% in blocks, 8 bits": {
        "learner": "weight-sparse,uniform-quant",
        "sparsity": 0.9,
        "sparsity_pattern": "16x1",
        "forms": ["litert"],
    },
}
_FOR_DENSE_LAYERS = ("low rank, half the weights", "90% in blocks, 8 bits")
_MODELS = ("Dense", "ResNet-20")
_QUICKLY: Record = {"search": "uniform", "finetune_steps": 0, "calibration_samples": 64}
"""Bytes and time don't depend on how well the weights are fitted."""
_SAMPLES = 256
_ROWS = (1, 64)


def _forms(model: str) -> list[tuple[int, str, str]]:
    """Return each run of the model with its number, once for each of its forms."""
    return [
        (number, run, form)
        for number, run in enumerate(_RUNS)
        if model == "Dense" or run not in _FOR_DENSE_LAYERS
        for form in _RUNS[run].get("forms", ["portable" if number else _STOCK])
    ]


def _timed(bench: Bench, model: str) -> dict[str, Record]:
    """Write each run's forms, and then time them all in one process."""
    name, folders, parameters = _short(model), dict[str, Path](), 0
    source = {} if model == "Dense" else resnet(20, bench)
    for number, run, form in _forms(model):
        flags = {"forms": [form], **_RUNS[run], **source}
        parameters = bench.module(own := f"serving-{name}-{number}", "serving", flags)["parameters"]
        folders[f"{run}/{form}"] = bench.results / own / form
    flags = {"folders": folders, "parameters": parameters}
    return dict(bench.module(f"serving-{name}-times", "serving", flags)["forms"])


def _figures(model: str, name: str, bench: Bench) -> Record:
    found, stock = (_timed(bench, model)[each] for each in (name, f"original/{_STOCK}"))
    figures = {"bytes": found["bytes"], "load_ms": found["load_ms"]}
    for rows, ours, theirs in zip(_ROWS, found["ms"], stock["ms"], strict=True):
        figures |= {f"time_{rows}": ours / theirs, f"ms_{rows}": ours}
    return figures | {"resident_mb": (found["resident"] or 0) / 1e6}


def _whole_command(form: str, bench: Bench) -> Record:
    """Each seed's folder is timed beside the stock one."""
    flags = resnet(20, bench) | {"learner": "uniform-quant", "serving_runtime": "litert"}
    runs = bench.over_seeds("server", flags)
    stock = bench.module("server-stock", "serving", resnet(20, bench) | {"forms": [_STOCK]})
    folders = {str(seed): bench.results / f"server-seed{seed}" for seed in bench.seeds}
    given = {"folders": folders | {_STOCK: bench.results / "server-stock" / _STOCK}}
    timed = bench.module("server-times", "serving", given | {"parameters": stock["parameters"]})
    if form == _STOCK:
        names, seconds = [_STOCK], stock["export_seconds"]
        accuracy = 100 * runs[0]["before"]["metric"]
    else:
        names, seconds = [*folders], [run["wall_seconds"] for run in runs]
        accuracy = [100 * run["files"]["serving"]["metric"] for run in runs]
    times = {f"ms_{n}": [timed["forms"][x]["ms"][i] for x in names] for i, n in enumerate(_ROWS)}
    return {"accuracy": accuracy, "seconds": seconds} | times


def _short(model: str) -> str:
    return model.lower().replace("-", "")


TABLES = [
    Table(
        "server",
        "serving",
        "ResNet-20",
        {
            "accuracy": ACCURACY,
            "ms_1": TableColumn("ms, 1 image", ".2f", statistics.mean),
            "ms_64": TableColumn("ms, 64 images", ".1f", statistics.mean),
            "seconds": SECONDS,
        },
        [
            Row(_STOCK, "Stock `model.export`", partial(_whole_command, _STOCK)),
            Row(
                "litert",
                "`--learner uniform-quant --serving_runtime litert`",
                partial(_whole_command, "litert"),
            ),
        ],
    ),
    Table(
        "serving",
        "serving",
        "Model, run and form",
        {
            "bytes": TableColumn("Bytes", ".2f"),
            "time_1": TableColumn("Time, 1 row", ".2f"),
            "ms_1": TableColumn("ms", ".2f"),
            "time_64": TableColumn("Time, 64 rows", ".2f"),
            "ms_64": TableColumn("ms", ".2f"),
            "load_ms": TableColumn("Load, ms", ".0f"),
            "resident_mb": TableColumn("Resident, MB", ".1f"),
        },
        [
            Row(
                f"{_short(model)}-{number}-{form}",
                f"{model}, {run}, `{form}`",
                partial(_figures, model, f"{run}/{form}"),
            )
            for model in _MODELS
            for number, run, form in _forms(model)
        ],
    ),
]


def dense_model() -> Any:
    """Return two 768-3072-768 blocks with random weights."""
    import keras

    keras.utils.set_random_seed(0)
    block = [(3072, "relu"), (768, None)]
    return keras.Sequential([keras.Input((768,)), *(keras.layers.Dense(*x) for x in 2 * block)])


def _write(flags: Record, out: Path) -> Record:
    from kerf.config.checks import UserObjects, resolve
    from kerf.config.settings import Settings
    from kerf.stages.chain import Chain
    from kerf.stages.inputs import deployment_for, load_inputs
    from kerf.targets.checking import write_checked
    from kerf.targets.serving import Serving
    from kerf.utils.console import Console

    forms, console = flags.pop("forms"), Console(quiet=True)
    if "dataset" in flags:
        given = UserObjects(data=np.load(flags.pop("dataset"))["x_train"][:_SAMPLES])
    else:
        given = UserObjects(dense_model(), np.random.default_rng(0).normal(size=(_SAMPLES, 768)))
    settings = resolve(Settings(quiet=True, **_QUICKLY, **flags), console, given)[0]
    settings, job, execution = load_inputs(given, settings, console)
    start = time.perf_counter()
    if forms == [_STOCK]:
        job.net.model.export(out / _STOCK / "serving/1", verbose=False)
    else:
        deployment = deployment_for(settings, job, execution)
        result = Chain(settings, None, job, deployment, execution).run().compressed
        inputs, quantized = job.data.test.take(slice(8)).inputs, result.quantized(job)
        for form in forms:
            target = Serving(replace(Serving.Options(), serving_runtime=form))
            write_checked(target, result.net, out / form, inputs, quantized)
    return {
        "parameters": job.net.model.count_params(),
        "export_seconds": time.perf_counter() - start,
    }


def _signature(version: Path) -> Any:
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    content = SavedModel.FromString((version / "saved_model.pb").read_bytes())
    return content.meta_graphs[0].signature_def["serving_default"]


def _started(version: Path, rows: int) -> Callable[[], object]:
    """Load a version as a server with --prefer_tflite_model does, and warm it up on one row."""
    from ai_edge_litert.interpreter import Interpreter

    from kerf.targets.serving.session import restored

    signature = _signature(version)
    (port,) = signature.inputs.values()
    shape = [rows, *(axis.size for axis in port.tensor_shape.dim[1:])]
    values = np.random.default_rng(0).random(shape, np.float32)
    if (file := version / "model.tflite").exists():
        runner = Interpreter(model_content=file.read_bytes(), num_threads=1).get_signature_runner()

        def predict(inputs: Sequence[Array]) -> list[Array]:
            return [*runner(**dict(zip(signature.inputs, inputs, strict=True))).values()]
    else:
        predict = restored(version, [*signature.inputs], [*signature.outputs], 1)  # type: ignore[assignment]
    predict([values[:1]])
    return partial(predict, [values])


def _time(flags: Record) -> Record:
    from kerf.targets.footprint import footprint
    from kerf.targets.timing import time_alternately

    versions = [Path(folder) / "serving/1" for folder in flags["folders"].values()]
    # On a busy machine, the wall clock would add most to the longest calls, and flatter the rest.
    timed = partial(time_alternately, seconds=15, clock=time.process_time)
    times = [timed([_started(version, rows) for version in versions]) for rows in _ROWS]
    forms = {}
    for name, version, *each in zip(flags["folders"], versions, *times, strict=True):
        loads = [footprint(partial(_started, version, 1), time.process_time) for _ in range(3)]
        load_ms, resident = sorted(loads)[1]
        share = size_on_disk(version) / (4 * flags["parameters"])
        forms[name] = {"bytes": share, "ms": each, "load_ms": load_ms, "resident": resident}
    return {"forms": forms}


if __name__ == "__main__":
    os.environ |= {"TF_NUM_INTRAOP_THREADS": "1", "OMP_NUM_THREADS": "1"}
    asked, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
    report = _time(asked) if "folders" in asked else _write(asked, folder)
    (folder / "report.json").write_text(json.dumps(report))
