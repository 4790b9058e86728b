"""The peers' runs share Kerf's splits, its order of batches, and a form of report."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kerf.cli import configure_process
from kerf.config.settings import Settings
from kerf.core.data import Data
from kerf.utils.arrays import Array


def load_peer_inputs(model: str, data: str, seed: int) -> tuple[Any, Data]:
    """Return the model as Keras 2, which is all that tfmot takes."""
    configure_process(verbose=False)
    import tf_keras

    tf_keras.utils.set_random_seed(seed)
    return tf_keras.models.load_model(model, compile=False), load_splits(data)


def load_splits(data: str) -> Data:
    from kerf.data_sources.loading import load_data
    from kerf.data_sources.options import DataOptions
    from kerf.utils.console import Console

    return load_data(data, Settings().pick(DataOptions), Console())


def batches_of(splits: Data, seed: int) -> Iterator[tuple[Array, Array]]:
    for batch in splits.train.shuffled(64, seed):
        yield batch.inputs[0].astype(np.float32), batch.labels[0]


def fit(net: Any, splits: Data, steps: int, rate: float, seed: int, *callbacks: Any) -> float:
    """Train with Adam on a cosine schedule, and return the seconds that it took."""
    import tf_keras

    optimizer = tf_keras.optimizers.Adam(tf_keras.optimizers.schedules.CosineDecay(rate, steps))
    net.compile(optimizer, "sparse_categorical_crossentropy")
    start = time.perf_counter()
    net.fit(batches_of(splits, seed), steps_per_epoch=steps, callbacks=list(callbacks), verbose=0)
    return time.perf_counter() - start


def write_report(
    out: Path, settings: str, file: Path, validation: float, test: float, **figures: float
) -> None:
    report = {"settings": settings, "validation": validation, "test": test, **figures}
    (out / "report.json").write_text(json.dumps({**report, "bytes": file.stat().st_size}))
