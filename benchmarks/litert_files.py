"""This measures .tflite files that have one input and one output, whoever wrote them."""

from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from kerf.core.data import Samples
from kerf.targets.litert.running import encoded


def accuracy_of(path: Path, samples: Samples) -> float:
    runner = Interpreter(str(path), num_threads=2).get_signature_runner()
    ((name, port),), right = runner.get_input_details().items(), 0
    for batch in samples.batches(100):
        (x,), (y,) = batch.inputs, batch.labels
        (output,) = runner(**{name: encoded(x.astype(np.float32), *port["quantization"])}).values()
        right += int((output.argmax(-1) == y).sum())
    return right / len(samples)
