"""This measures .tflite files that have one input and one output, whoever wrote them.

Usage: python -m benchmarks.litert_files FILE DATA.npz OUT_FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.peer import load_splits
from kerf.core.data import Samples
from kerf.targets.litert.running import encoded


def accuracy_of(path: Path, samples: Samples) -> float:
    runner, right = Interpreter(str(path), num_threads=2), 0
    (port,), (output,) = runner.get_input_details(), runner.get_output_details()
    for batch in samples.batches(100):
        (x,), (y,) = batch.inputs, batch.labels
        runner.resize_tensor_input(port["index"], x.shape)
        runner.allocate_tensors()
        runner.set_tensor(port["index"], encoded(x.astype(np.float32), *port["quantization"]))
        runner.invoke()
        right += int((runner.get_tensor(output["index"]).argmax(-1) == y).sum())
    return right / len(samples)


if __name__ == "__main__":
    accuracy = accuracy_of(Path(sys.argv[1]), load_splits(sys.argv[2]).test)
    Path(sys.argv[3], "report.json").write_text(json.dumps({"accuracy": accuracy}))
