"""This measures .tflite files that have one input and one output, whoever wrote them.

Usage: python -m benchmarks.litert_files OUT_FOLDER FILE..., which times them in alternation.
"""

import json
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from kerf.core.data import Samples
from kerf.targets.litert.exporter import encoded
from kerf.targets.timing import time_alternately


def accuracy_of(path: Path, samples: Samples) -> float:
    runner = Interpreter(str(path), num_threads=2).get_signature_runner()
    ((name, port),), right = runner.get_input_details().items(), 0
    for batch in samples.batches(100):
        (x,), (y,) = batch.inputs, batch.labels
        (output,) = runner(**{name: encoded(x.astype(np.float32), *port["quantization"])}).values()
        right += int((output.argmax(-1) == y).sum())
    return right / len(samples)


def main(out: Path, paths: list[str]) -> None:
    interpreters = [Interpreter(path, num_threads=1) for path in paths]
    for interpreter in interpreters:
        interpreter.allocate_tensors()
        (port,) = interpreter.get_input_details()
        pixels = np.random.default_rng(0).integers(128, size=port["shape"])
        interpreter.set_tensor(port["index"], pixels.astype(port["dtype"]))
    times = time_alternately([interpreter.invoke for interpreter in interpreters], seconds=5)
    (out / "report.json").write_text(json.dumps({"milliseconds": times}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
