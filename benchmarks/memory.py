"""This suite sets memory against the amount of data.

Usage: python -m benchmarks.memory npz|stream COUNT OUT_FOLDER
"""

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


def _peaks(kind: str, bench: Bench) -> Record:
    few, many = (bench.module(f"memory-{kind}-{n}", "memory", kind, n) for n in _COUNTS)
    return {"few": few["peak_gb"], "many": many["peak_gb"]}


TABLES = [
    Table(
        "memory",
        "benchmarks",
        "Peak GB",
        {
            key: TableColumn(f"{n:,} images", ".2f")
            for key, n in zip(("few", "many"), _COUNTS, strict=True)
        },
        [
            Row("npz", "From a `.npz`", partial(_peaks, "npz")),
            Row("stream", "From a `tf.data.Dataset`", partial(_peaks, "stream")),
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
    if kind == "npz":
        data: Any = _write_npz(out / "data.npz", count)
    else:
        spec = tf.TensorSpec((_LOT, *_SHAPE))
        data = tf.data.Dataset.from_generator(
            lambda: map(_lot, range(count // _LOT)), output_signature=spec
        )
    result = kerf.compress(model, data, learner="channel-pruned", rollouts=10, finetune_steps=20)
    (out / "data.npz").unlink(missing_ok=True)
    (out / "report.json").write_text(json.dumps(result.report))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
