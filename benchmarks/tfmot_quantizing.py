"""These peers train: tfmot's quantization-aware training, and its clustering.

Usage: python -m benchmarks.tfmot_quantizing MODEL DATA aware|cluster BITS STEPS RATE SEED OUT
"""

import gzip
import sys
from pathlib import Path
from typing import Any

from benchmarks.litert_files import accuracy_of
from benchmarks.peer import fit, load_peer_inputs, write_report
from kerf.utils.tfmot import load_tfmot


def _aware(net: Any, bits: int) -> Any:
    quantization = load_tfmot().quantization.keras
    scheme = quantization.experimental.default_n_bit.DefaultNBitQuantizeScheme(
        num_bits_weight=bits, num_bits_activation=8
    )
    return quantization.quantize_apply(quantization.quantize_annotate_model(net), scheme)


def _clustered(net: Any, bits: int) -> Any:
    clustering = load_tfmot().clustering.keras
    start = clustering.CentroidInitialization.KMEANS_PLUS_PLUS
    return clustering.cluster_weights(net, 2**bits, start)


def main(
    model: str, data: str, method: str, bits: int, steps: int, rate: float, seed: int, out: Path
) -> None:
    net, splits = load_peer_inputs(model, data, seed)
    import tensorflow as tf

    net = _aware(net, bits) if method == "aware" else _clustered(net, bits)
    seconds = fit(net, splits, steps, rate, seed) if steps else 0.0
    path = small = out / "model.tflite"
    if method == "aware":
        converter = tf.lite.TFLiteConverter.from_keras_model(net)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter._experimental_low_bit_qat = True
        path.write_bytes(converter.convert())
    else:
        net = load_tfmot().clustering.keras.strip_clustering(net)
        path.write_bytes(tf.lite.TFLiteConverter.from_keras_model(net).convert())
        # Clustering saves space only once a file is compressed. The converter folds BatchNorm
        # into the kernels, which spoils the clusters, so the Keras file is the smaller one.
        net.save(out / "model.h5", include_optimizer=False)
        sizes = (gzip.compress(file.read_bytes()) for file in (path, out / "model.h5"))
        small = out / "model.gz"
        small.write_bytes(min(sizes, key=len))
    scores = (accuracy_of(path, samples) for samples in (splits.validation, splits.test))
    settings = f"rate {rate:g}" if steps else "k-means++"
    write_report(out, settings, small, *scores, fit_seconds=seconds)


if __name__ == "__main__":
    a = sys.argv
    main(a[1], a[2], a[3], int(a[4]), int(a[5]), float(a[6]), int(a[7]), Path(a[8]))
