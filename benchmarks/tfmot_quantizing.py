"""This peer is tfmot's quantization-aware training.

Usage: python -m benchmarks.tfmot_quantizing MODEL DATA BITS STEPS RATE SEED OUT
"""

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


def main(model: str, data: str, bits: int, steps: int, rate: float, seed: int, out: Path) -> None:
    net, splits = load_peer_inputs(model, data, seed)
    import tensorflow as tf

    net = _aware(net, bits)
    seconds = fit(net, splits, steps, rate, seed)
    converter = tf.lite.TFLiteConverter.from_keras_model(net)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter._experimental_low_bit_qat = True
    (path := out / "model.tflite").write_bytes(converter.convert())
    scores = (accuracy_of(path, samples) for samples in (splits.validation, splits.test))
    write_report(out, f"rate {rate:g}", path, *scores, fit_seconds=seconds)


if __name__ == "__main__":
    a = sys.argv
    main(a[1], a[2], int(a[3]), int(a[4]), float(a[5]), int(a[6]), Path(a[7]))
