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


class Interpreter:
    def __init__(self) -> None:
        self._child = Child(interpreter_process.__name__, "main", None)
        weakref.finalize(self, self._child.stop)
        self._outputs = 0

    def load(self, content: bytes) -> int:
        """Load a file into an ample arena, and return the bytes that it holds there."""
        graphs = File(content).model.subgraphs
        self._outputs = len(graphs[0].outputs)
        values = sum(math.prod(map(int, t.shape)) + 256 for graph in graphs for t in graph.tensors)
        printed = self._checked("load", content, 8 * values + 2**16)[1]
        return int(re.findall(r"allocation total (\d+)", printed)[-1])

    def least_arena(self, content: bytes) -> int:
        """Return the size of the smallest arena that the file loads in."""
        return int(self._checked("least_arena", content, self.load(content))[0])

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Take and give the file's own types. The samples of a batch are run one at a time."""
        return list(self._checked("run", list(inputs), self._outputs)[0])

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
