"""Each form of the SavedModel against the original as stock `model.export` writes it.

Usage: python -m benchmarks.serving FLAGS_AS_JSON OUT_FOLDER. The flags hold `forms` to write, or
`folders` to time.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Record, markdown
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
_MODELS = {"Dense": list(_RUNS), "ResNet-20": list(_RUNS), "ResNet-56": list(_RUNS)[:2]}
_QUICKLY: Record = {"search": "uniform", "finetune_steps": 0, "calibration_samples": 64}
"""Bytes and time don't depend on how well the weights are fitted."""
_SAMPLES = 256
_ROWS = (1, 64)


def table(bench: Bench) -> str:
    rows, notes = [], []
    for model, runs in list(_MODELS.items())[bench.quick :]:
        timed = _measured(bench, model, runs[:2] if bench.quick else runs)
        for name, found in timed.items():
            run, form = name.split("/")
            shares = [np.divide(found["ms"], timed[f"original/{_STOCK}"]["ms"])[i] for i in (0, 1)]
            times = [f"{x:.2f} ({ms:.2f} ms)" for x, ms in zip(shares, found["ms"], strict=True)]
            load = [f"{found['load_ms']:.0f}", f"{(found['resident'] or 0) / 1e6:.1f}"]
            rows.append([model, run, f"`{form}`", f"{found['bytes']:.2f}", *times, *load])
        pair = [timed.get(f"{run}/litert") for run in ("90% in blocks, 8 bits", "8 bits")]
        if pair[0] and pair[1]:
            one, many = np.divide(pair[0]["ms"], pair[1]["ms"])
            notes.append(
                f"In blocks, `model.tflite` takes {one:.2f} of the dense int8 file's time at 1 "
                f"row, and {many:.2f} at 64."
            )
    command = ["main.py", "--learner=weight-sparse", "--overwrite"]
    if first := bench.measure("serving-readme", lambda out: [*command, f"--output_dir={out}"]):
        after, before = (first["files"]["serving"][key] for key in ("bytes", "bytes_before"))
        notes.append(
            f"`python main.py --learner weight-sparse` takes `serving/` from {before:,} bytes to "
            f"{after:,}, which is {after / before:.2f}."
        )
    header = ["Model", "Run", "Form", "Bytes", "1 row", "64 rows", "Load, ms", "Resident, MB"]
    return "\n\n".join([markdown(header, rows), *notes])


def _measured(bench: Bench, model: str, runs: list[str]) -> dict[str, Record]:
    """Write each run's forms, and then time them all in one process."""
    name, folders, parameters = model.lower().replace("-", ""), dict[str, Path](), 0
    source = {"model": bench.models / f"{name}_cifar10.keras", "dataset": bench.cifar10}
    for number, run in enumerate(runs):
        if model != "Dense" and run in _FOR_DENSE_LAYERS:
            continue
        flags = {"forms": ["portable"] if number else [_STOCK], **_RUNS[run]}
        flags |= {} if model == "Dense" else source
        if written := bench.module(own := f"serving-{name}-{number}", "serving", flags):
            folders |= {f"{run}/{form}": bench.results / own / form for form in flags["forms"]}
            parameters = written["parameters"]
    if f"original/{_STOCK}" not in folders:
        return {}
    flags = {"folders": folders, "parameters": parameters}
    timed = bench.module(f"serving-{name}-times", "serving", flags)
    return timed["forms"] if timed else {}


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
    settings, subject, execution = load_inputs(given, settings, console)
    if forms == [_STOCK]:
        subject.net.model.export(out / _STOCK / "serving/1", verbose=False)
    else:
        deployment = deployment_for(settings, subject, execution)
        result = Chain(settings, None, subject, deployment, execution).run().compressed
        inputs, quantized = subject.data.test.take(slice(8)).inputs, result.quantized(subject)
        for form in forms:
            target = Serving(replace(Serving.Options(), serving_runtime=form))
            write_checked(target, result.net, out / form, inputs, quantized)
    return {"parameters": subject.net.model.count_params()}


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
