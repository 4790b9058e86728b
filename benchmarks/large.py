"""This suite measures the refit on a deep stack of wide layers, and on single very wide ones.

Usage: python -m benchmarks.large FLAGS_AS_JSON stack|INPUTS OUT_FOLDER
"""

import json
import resource
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Record
from benchmarks.tables import SECONDS, Row, Table, TableColumn
from kerf.cli import configure_process

_BLOCKS, _WIDTH, _HIDDEN = 24, 768, 3072
_INPUTS = (4096, 4900, 8192, 25088)
_WIDE: Record = {
    "learner": "uniform-quant",
    "weight_bits": 4,
    "activation_bits": 32,
    "finetune_steps": 0,
}


def _figures(shape: str, flags: Record, bench: Bench) -> Record:
    run = bench.module(f"large-{shape}", "large", flags, shape)
    sizes = {"weights": run["weights"] / 1e6, "peak": (run["peak"] - run["footprint"]) / 1e6}
    return sizes | {"seconds": run["seconds"], "deviation": run["deviation"]}


TABLES = [
    Table(
        "large",
        "benchmarks",
        "Model",
        {
            "weights": TableColumn("Weights, MB", ",.0f"),
            "peak": TableColumn("Peak, MB", ",.0f"),
            "seconds": SECONDS,
            "deviation": TableColumn("Relative deviation", ".2g"),
        },
        [
            Row(
                "stack",
                f"{_BLOCKS} blocks of {_WIDTH} by {_HIDDEN:,}, 8 bits",
                partial(_figures, "stack", {"learner": "uniform-quant", "finetune_steps": 0}),
            ),
            *(
                Row(str(n), f"One layer of {n:,} inputs, 4 bits", partial(_figures, str(n), _WIDE))
                for n in _INPUTS
            ),
        ],
    )
]


def _peak() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(flags: dict[str, Any], shape: str) -> Record:
    configure_process(verbose=False)
    import keras

    keras.utils.set_random_seed(0)
    keras.layers.Dense(2)(np.ones((2, 2), np.float32))
    footprint, inputs = _peak(), _WIDTH if shape == "stack" else int(shape)
    x = given = keras.Input((inputs,))
    for _ in range(_BLOCKS if shape == "stack" else 0):
        branch = keras.layers.Dense(_WIDTH)(keras.layers.Dense(_HIDDEN, "relu")(x))
        x = keras.layers.Add()([x, branch])
    model = keras.Model(given, x if shape == "stack" else keras.layers.Dense(512)(x))
    # Real features are correlated, and a refit has nothing to gain from ones that aren't.
    rng = np.random.default_rng(0)
    data = rng.standard_normal((2000, 128), np.float32) @ rng.standard_normal(
        (128, inputs), np.float32
    )

    import kerf

    start = time.perf_counter()
    report = kerf.compress(model, data / 128**0.5, **flags).report
    return {
        "weights": 4 * model.count_params(),
        "footprint": footprint,
        "peak": _peak(),
        "seconds": time.perf_counter() - start,
        "stages": report["seconds"],
        "deviation": report["after"]["metric"],
    }


if __name__ == "__main__":
    found = main(json.loads(sys.argv[1]), sys.argv[2])
    (Path(sys.argv[3]) / "report.json").write_text(json.dumps(found))
