"""The peer: tfmot's gradual magnitude pruning, on Kerf's splits and with the same steps.

Usage: python -m benchmarks.tfmot_pruning MODEL.h5 DATA.npz SPARSITY STEPS RATE SEED OUT_FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np

from kerf.cli import configure_process


def main(
    model: str, data: str, sparsity: float, steps: int, rate: float, seed: int, out: Path
) -> None:
    configure_process(verbose=False)
    import tf_keras

    from kerf.data_sources.loading import load_data
    from kerf.utils.console import Console
    from kerf.utils.tfmot import load_tfmot

    pruning = load_tfmot().sparsity.keras
    splits = load_data(data, None, Console())
    tf_keras.utils.set_random_seed(seed)
    every = max(steps // 56, 1)
    schedule = pruning.PolynomialDecay(0.0, sparsity, 0, 28 * every, frequency=every)
    net = pruning.prune_low_magnitude(tf_keras.models.load_model(model, compile=False), schedule)
    optimizer = tf_keras.optimizers.Adam(tf_keras.optimizers.schedules.CosineDecay(rate, steps))
    net.compile(optimizer, "sparse_categorical_crossentropy")
    batches = (
        (batch.inputs[0].astype(np.float32), batch.labels[0])
        for batch in splits.train.shuffled(64, seed)
    )
    net.fit(batches, steps_per_epoch=steps, callbacks=[pruning.UpdatePruningStep()], verbose=0)
    pruning.strip_pruning(net).save(out / "model.h5")

    loaded = tf_keras.models.load_model(out / "model.h5", compile=False)
    kernels = [weight for weight in loaded.get_weights() if weight.ndim > 1]
    report = {"sparsity": sum(int((k == 0).sum()) for k in kernels) / sum(k.size for k in kernels)}
    for name, samples in (("validation", splits.validation), ("test", splits.test)):
        (x,), (y,) = samples.take(slice(None))
        report[name] = float((loaded.predict(x, 128, verbose=0).argmax(-1) == y).mean())
    (out / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    a = sys.argv
    main(a[1], a[2], float(a[3]), int(a[4]), float(a[5]), int(a[6]), Path(a[7]))
