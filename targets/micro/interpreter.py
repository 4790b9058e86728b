"""TFLite Micro's own interpreter tells what arena a file needs, and what it answers."""

import math
import pickle
import re
import weakref
from collections.abc import Sequence
from typing import Any

from kerf.core.errors import ExportError
from kerf.targets.children import Child
from kerf.targets.litert.integer.flatbuffer import File
from kerf.targets.micro import interpreter_process
from kerf.utils.arrays import Array
from kerf.utils.text import gist

_STEP = 16
"""The arena's parts are aligned to this many bytes."""


class Interpreter:
    def __init__(self) -> None:
        self._start()
        self._outputs = 0

    def _start(self) -> None:
        self._child = Child(interpreter_process.__name__, "main", None)
        weakref.finalize(self, self._child.stop)

    def load(self, content: bytes) -> int:
        """Load a file into an ample arena, and return the bytes that it holds there."""
        graphs = File(content).model.subgraphs
        self._outputs = len(graphs[0].outputs)
        values = sum(math.prod(map(int, t.shape)) + 256 for graph in graphs for t in graph.tensors)
        printed = self._checked(content, 8 * values + 2**16)[1]
        return int(re.findall(r"allocation total (\d+)", printed)[-1])

    def least_arena(self, content: bytes) -> int:
        """Return the size of the smallest arena that the file loads in, and leave it loaded there.

        While it plans a small model, the interpreter needs more than it holds afterwards.
        """
        low = high = self.load(content)
        step = _STEP
        while not self._fits(content, high):
            low, high, step = high + _STEP, high + step, 2 * step
        while low < high:
            middle = low + (high - low) // (2 * _STEP) * _STEP
            low, high = (low, middle) if self._fits(content, middle) else (middle + _STEP, high)
        self._checked(content, high)
        return high

    def _fits(self, content: bytes, arena: int) -> bool:
        try:
            return self._ask(content, arena) is not None
        except ExportError:  # Some kernels crash where they run out of room.
            self._start()
            return False

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Take and give the file's own types. The samples of a batch are run one at a time."""
        return list(self._checked(list(inputs), self._outputs)[0])

    def _checked(self, *request: Any) -> tuple[Any, str]:
        self._child.printed()
        answer, printed = self._ask(*request), self._child.printed()
        if answer is None:
            raise ExportError(
                f"TFLite Micro refuses it: {gist(' '.join(printed.splitlines()), 300)}"
            )
        return answer, printed

    def _ask(self, *request: Any) -> Any:
        try:
            pickle.dump(request, self._child.requests)
            self._child.requests.flush()
            return pickle.load(self._child.answers)
        except (BrokenPipeError, EOFError) as error:
            raise ExportError(f"TFLite Micro failed, as {self._child.cause_of_end()}") from error
