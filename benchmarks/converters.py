"""These peers need no training: the stock converter and ai-edge-quantizer, fully integer.

Usage: python -m benchmarks.converters MODEL.h5 DATA.npz stock|aeq BITS SEED OUT
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.litert_files import accuracy_of
from benchmarks.peer import load_peer_inputs, write_report
from kerf.utils.arrays import Array

_CALIBRATION_SAMPLES = 1024


def _stock(converter: Any, images: Array) -> Iterator[tuple[str, bytes]]:
    import tensorflow as tf

    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in images)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    yield "per channel", converter.convert()


def edge_quantized(converter: Any, images: Array, bits: int) -> Iterator[tuple[str, bytes]]:
    """Yield a file for each of its algorithms that takes a convolution."""
    from ai_edge_litert.interpreter import Interpreter
    from ai_edge_quantizer import Quantizer

    content = converter.convert()
    (name,) = Interpreter(model_content=content).get_signature_runner().get_input_details()
    ranges = None
    for algorithm in ("min_max_uniform_quantize", "OCTAV", "MSE"):
        quantizer = Quantizer(content)
        quantizer.add_static_config(".*", "*", 8, 8)
        for op in ("CONV_2D", "FULLY_CONNECTED"):
            quantizer.add_static_config(".*", op, 8, bits, algorithm_key=algorithm)
        samples = {"serving_default": [{name: image[None]} for image in images]}
        ranges = ranges or quantizer.calibrate(samples, num_threads=2)
        yield algorithm.split("_uniform")[0], bytes(quantizer.quantize(ranges).quantized_model)


def main(model: str, data: str, method: str, bits: int, seed: int, out: Path) -> None:
    net, splits = load_peer_inputs(model, data, seed)
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_keras_model(net)
    batch = splits.train.draw(_CALIBRATION_SAMPLES, seed, "calibration").take(slice(None))
    images = batch.inputs[0].astype(np.float32)
    stock = method == "stock"
    files = _stock(converter, images) if stock else edge_quantized(converter, images, bits)
    scores = {}
    for name, content in files:
        (out / f"{name}.tflite").write_bytes(content)
        scores[name] = accuracy_of(out / f"{name}.tflite", splits.validation)
    best = max(scores, key=scores.__getitem__)
    path = out / f"{best}.tflite"
    write_report(out, best, path, scores[best], accuracy_of(path, splits.test))


if __name__ == "__main__":
    a = sys.argv
    main(a[1], a[2], a[3], int(a[4]), int(a[5]), Path(a[6]))
