"""A child process converts SavedModels to LiteRT, because the converter can crash its process.

It reads a JSON line [source, target, sparse] and answers with one: the error, or "".
"""

import json
import os
import sys
import threading
from pathlib import Path

_IDLE_SECONDS = 120
"""Loading TensorFlow takes longer than most conversions, so the process waits for more work."""


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The converter prints.
    import tensorflow as tf

    while True:
        idle = threading.Timer(_IDLE_SECONDS, os._exit, [0])
        idle.start()
        request = sys.stdin.readline()
        idle.cancel()
        if not request:
            os._exit(0)
        source, target, sparse = json.loads(request)
        try:
            converter = tf.lite.TFLiteConverter.from_saved_model(source)
            if sparse:
                converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
            Path(target).write_bytes(converter.convert())
            failure = ""
        except Exception as error:
            failure = str(error) or type(error).__name__
        print(json.dumps(failure), file=answers)
