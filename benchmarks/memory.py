"""This suite sets memory against the amount of data, and against the calls in one process.

Usage: python -m benchmarks.memory npz|stream|calls COUNT OUT_FOLDER
"""

import gc
import json
import sys
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Record
from benchmarks.tables import Row, Table, TableColumn

_SHAPE = (32, 32, 3)
_LOT = 100
_COUNTS = (10_000, 100_000)
_CALLS = 20


def _peaks(kind: str, bench: Bench) -> Record:
    few, many = (bench.module(f"memory-{kind}-{n}", "memory", kind, n) for n in _COUNTS)
    return {"few": few["peak_gb"], "many": many["peak_gb"]}


def _resident(bench: Bench) -> Record:
    sizes = bench.module("memory-calls", "memory", "calls", _CALLS)["resident_gb"]
    return {"few": sizes[_CALLS // 4 - 1], "many": sizes[-1]}


TABLES = [
    Table(
        "memory",
        "benchmarks",
        "Memory",
        {"few": TableColumn("GB, first", ".2f"), "many": TableColumn("GB, second", ".2f")},
        [
            Row(
                "npz", "Peak, from a `.npz` of 10,000 and of 100,000 images", partial(_peaks, "npz")
            ),
            Row("stream", "The same from a `tf.data.Dataset`", partial(_peaks, "stream")),
            Row("calls", "Resident, after 5 and after 20 calls in one process", _resident),
        ],
    )
]


def _lot(number: int) -> Any:
    return np.random.default_rng(number).random((_LOT, *_SHAPE), np.float32)


def _write_npz(path: Path, count: int) -> Path:
    with (
        zipfile.ZipFile(path, "w") as archive,
        archive.open("x_train.npy", "w", force_zip64=True) as file,
    ):
        header = {"descr": "<f4", "fortran_order": False, "shape": (count, *_SHAPE)}
        np.lib.format.write_array_header_1_0(file, header)
        for number in range(count // _LOT):
            file.write(_lot(number).tobytes())
    return path


def main(kind: str, count: int, out: Path) -> None:
    from kerf.cli import configure_process

    configure_process(verbose=False)
    import keras
    import tensorflow as tf

    import kerf

    stack = [keras.layers.Conv2D(16, 3, 2, activation="relu") for _ in range(3)]
    model = keras.Sequential(
        [keras.Input(_SHAPE), *stack, keras.layers.Flatten(), keras.layers.Dense(10)]
    )
    data = _lot(0)
    if kind == "npz":
        data = _write_npz(out / "data.npz", count)
    elif kind == "stream":
        spec = tf.TensorSpec((_LOT, *_SHAPE))
        data = tf.data.Dataset.from_generator(
            lambda: map(_lot, range(count // _LOT)), output_signature=spec
        )
    resident = []
    for _ in range(count if kind == "calls" else 1):
        kerf.compress(model, data, learner="channel-pruned", rollouts=10, finetune_steps=20)
        gc.collect()
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e9)
    (out / "data.npz").unlink(missing_ok=True)
    (out / "report.json").write_text(json.dumps({"resident_gb": resident}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
