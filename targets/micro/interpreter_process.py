"""A child process runs TFLite Micro, which prints its findings and aborts on a failed check.

It reads pickled requests. A file with an arena's size loads the file, and a list of inputs runs
it. The answer is True or the outputs, or else None.
"""

import os
import pickle
import sys
from typing import Any

import numpy as np


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    from tflite_micro import runtime

    interpreter: Any = None
    while sys.stdin.buffer.peek(1):
        first, second = pickle.load(sys.stdin.buffer)
        try:
            if isinstance(first, bytes):
                interpreter = runtime.Interpreter.from_bytes(first, arena_size=second)
                interpreter.print_allocations()
                answer: Any = True
            else:
                answer = _run(interpreter, first, second)
        except RuntimeError:
            answer = None
        pickle.dump(answer, answers)
        answers.flush()


def _run(interpreter: Any, inputs: list[Any], outputs: int) -> list[Any]:
    rows = []
    for row in range(len(inputs[0])):
        interpreter.reset()  # A fused LSTM keeps its state.
        for index, values in enumerate(inputs):
            interpreter.set_input(np.ascontiguousarray(values[row : row + 1]), index)
        interpreter.invoke()
        rows.append([interpreter.get_output(index).copy() for index in range(outputs)])
    return [np.concatenate(parts) for parts in zip(*rows, strict=True)]
