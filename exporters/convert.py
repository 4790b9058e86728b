"""Converts a SavedModel to LiteRT. It runs as a child process: the converter can crash its own.

Usage: python convert.py SAVED_MODEL OUT.tflite dense|sparse
"""

import sys
from pathlib import Path


def main(source: str, target: str, encoding: str) -> None:
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_saved_model(source)
    if encoding == "sparse":
        converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    try:
        Path(target).write_bytes(converter.convert())
    except Exception as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
