"""The converter's process is kept for the next file, and started again if it crashes."""

import atexit
import json
import os
import re
import threading
from contextlib import suppress
from pathlib import Path

from kerf.core.errors import ExportError
from kerf.targets.children import Child
from kerf.targets.litert import converter_process
from kerf.utils.text import gist


class MissingOpsError(ExportError):
    def __init__(self, names: list[str], failure: str) -> None:
        tables = any("Table" in name for name in names)
        why = " (its tables map only text to integers, or back)" if tables else ""
        super().__init__(f"LiteRT has no builtin op for {', '.join(names)}{why}")
        self.names, self.failure = names, failure


class Converter:
    def __init__(self) -> None:
        self._child: Child | None = None
        self._lock = threading.Lock()

    def start(self) -> Child:
        """Start the process if need be. Called early, this lets it load beside other work."""
        if self._child is None or not self._child.is_running:
            self.stop()
            quiet = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}
            self._child = Child(converter_process.__name__, "main", quiet)
        return self._child

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.stop()

    def convert(self, source: str, target: Path, sparse: bool) -> None:
        request = json.dumps([source, str(target.absolute()), sparse])
        with self._lock:
            answered, failure = self._ask(request)
            if not answered:  # It may have gone idle just now, or been spoilt by an earlier model.
                answered, failure = self._ask(request)
        if not answered:
            raise ExportError(f"the converter failed, as {failure}")
        if missing := sorted(set(re.findall(r"'tf\.(\w+)' op", failure))):
            raise MissingOpsError(missing, failure)
        if failure:
            raise ExportError(f"the converter failed: {gist(failure)}")

    def _ask(self, request: str) -> tuple[bool, str]:
        """Return whether the process answered, and its error or else the cause of its end."""
        child, answer = self.start(), b""
        try:
            with suppress(BrokenPipeError):
                child.requests.write(f"{request}\n".encode())
                child.requests.flush()
                answer = child.answers.readline()
            return (True, json.loads(answer)) if answer else (False, child.cause_of_end())
        finally:
            if not answer:  # A late answer would be taken for that to the next request.
                self.stop()


CONVERTER = Converter()
atexit.register(CONVERTER.stop)
