"""A child process runs TFLite Micro, which prints its findings and aborts on a failed check.

It reads a pickled method's name with its arguments, and answers with the result, or else None.
"""

import os
import pickle
import sys
from typing import Any

import numpy as np

_STEP = 16
"""The arena's parts are aligned to this many bytes."""


class _Session:
    def __init__(self) -> None:
        from tflite_micro import runtime

        self._open = runtime.Interpreter.from_bytes
        self._interpreter: Any = None

    def load(self, content: bytes, arena: int) -> bool:
        self._interpreter = self._open(content, arena_size=arena)
        self._interpreter.print_allocations()
        return True

    def least_arena(self, content: bytes, held: int) -> int:
        """While it prepares a small model, the interpreter needs more than it holds afterwards."""
        low, high, step = held, held, _STEP
        while not self._fits(content, high):
            low, high, step = high + _STEP, high + step, 2 * step
        while low < high:
            middle = low + (high - low) // (2 * _STEP) * _STEP
            low, high = (low, middle) if self._fits(content, middle) else (middle + _STEP, high)
        return high

    def _fits(self, content: bytes, arena: int) -> bool:
        """Some kernels crash where they run out of room, so a copy of this process tries."""
        if copy := os.fork():
            return not os.waitpid(copy, 0)[1]
        try:
            self._open(content, arena_size=arena)
            os._exit(0)
        finally:
            os._exit(1)

    def run(self, inputs: list[Any], outputs: int) -> list[Any]:
        interpreter, rows = self._interpreter, []
        for row in range(len(inputs[0])):
            interpreter.reset()  # A fused LSTM keeps its state.
            for index, values in enumerate(inputs):
                interpreter.set_input(np.ascontiguousarray(values[row : row + 1]), index)
            interpreter.invoke()
            rows.append([interpreter.get_output(index).copy() for index in range(outputs)])
        return [np.concatenate(parts) for parts in zip(*rows, strict=True)]


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The copies' crashes are expected.
    session = _Session()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, *arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = getattr(session, method)(*arguments)
        except RuntimeError:
            answer = None
        pickle.dump(answer, answers)
        answers.flush()
