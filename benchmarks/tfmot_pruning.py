"""This peer is tfmot's gradual magnitude pruning, on Kerf's splits and with the same steps.

Usage: python -m benchmarks.tfmot_pruning MODEL.h5 DATA.npz SPARSITY STEPS RATE SEED OUT_FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.peer import fit, load_peer_inputs
from kerf.core.data import Data
from kerf.utils.tfmot import load_tfmot


def pruned(
    original: Any, splits: Data, sparsity: float, steps: int, rate: float, seed: int
) -> tuple[Any, float]:
    """Return the model, and the seconds of its training."""
    pruning = load_tfmot().sparsity.keras
    every = max(steps // 56, 1)
    schedule = pruning.PolynomialDecay(0.0, sparsity, 0, 28 * every, frequency=every)
    net = pruning.prune_low_magnitude(original, schedule)
    seconds = fit(net, splits, steps, rate, seed, pruning.UpdatePruningStep())
    return pruning.strip_pruning(net), seconds


def main(
    model: str, data: str, sparsity: float, steps: int, rate: float, seed: int, out: Path
) -> None:
    original, splits = load_peer_inputs(model, data, seed)
    import tf_keras

    net, seconds = pruned(original, splits, sparsity, steps, rate, seed)
    net.save(out / "model.h5")
    loaded = tf_keras.models.load_model(out / "model.h5", compile=False)
    kernels = [weight for weight in loaded.get_weights() if weight.ndim > 1]
    report = {"sparsity": sum(int((k == 0).sum()) for k in kernels) / sum(k.size for k in kernels)}
    for name, samples in (("validation", splits.validation), ("test", splits.test)):
        batch = samples.take(slice(None))
        (x,), (y,) = batch.inputs, batch.labels
        report[name] = float((loaded.predict(x, 128, verbose=0).argmax(-1) == y).mean())
    about = {"settings": f"rate {rate:g}", "bytes": (out / "model.h5").stat().st_size}
    (out / "report.json").write_text(json.dumps(report | about | {"fit_seconds": seconds}))


if __name__ == "__main__":
    a = sys.argv
    main(a[1], a[2], float(a[3]), int(a[4]), float(a[5]), int(a[6]), Path(a[7]))
