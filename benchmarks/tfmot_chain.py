"""This peer is tfmot's chain: pruning, clustering and training at 8 bits, each keeping the last.

Usage: python -m benchmarks.tfmot_chain MODEL.h5 DATA.npz SPARSITY STEPS SEED OUT_FOLDER
"""

import gzip
import importlib
import sys
from pathlib import Path

from benchmarks.litert_files import accuracy_of
from benchmarks.peer import fit, load_peer_inputs, write_report
from benchmarks.tfmot_pruning import pruned
from kerf.utils.tfmot import load_tfmot

_CLUSTERS = 8


def main(model: str, data: str, sparsity: float, steps: int, seed: int, out: Path) -> None:
    net, splits = load_peer_inputs(model, data, seed)
    import tensorflow as tf

    tfmot = load_tfmot()
    clustering, quantization = tfmot.clustering.keras, tfmot.quantization.keras
    experimental = importlib.import_module(
        "tensorflow_model_optimization.python.core.clustering.keras.experimental.cluster"
    )
    net = pruned(net, splits, sparsity, steps // 2, 0.003, seed)[0]
    start = clustering.CentroidInitialization.KMEANS_PLUS_PLUS
    net = experimental.cluster_weights(net, _CLUSTERS, start, preserve_sparsity=True)
    fit(net, splits, steps // 4, 0.001, seed + 100)
    scheme = tfmot.experimental.combine.Default8BitClusterPreserveQuantizeScheme(True)
    net = quantization.quantize_annotate_model(clustering.strip_clustering(net))
    net = quantization.quantize_apply(net, scheme)
    fit(net, splits, steps // 4, 0.001, seed + 200)
    converter = tf.lite.TFLiteConverter.from_keras_model(net)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    path, small = out / "model.tflite", out / "model.tflite.gz"
    path.write_bytes(converter.convert())
    small.write_bytes(gzip.compress(path.read_bytes()))
    scores = (accuracy_of(path, samples) for samples in (splits.validation, splits.test))
    write_report(out, f"{_CLUSTERS} clusters", small, *scores)


if __name__ == "__main__":
    a = sys.argv
    main(a[1], a[2], float(a[3]), int(a[4]), int(a[5]), Path(a[6]))
