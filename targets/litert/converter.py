"""The converter's process is kept for the next file, and started again if it crashes."""

import atexit
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from kerf.core.errors import ExportError
from kerf.targets.litert import converter_process as convert
from kerf.utils.text import gist


class Converter:
    def __init__(self) -> None:
        self._child: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def start(self) -> "subprocess.Popen[str]":
        """Start the process if need be. Called early, this lets it load beside other work."""
        if self._child is None or self._child.poll() is not None:
            self.stop()
            self._child = subprocess.Popen(
                [sys.executable, convert.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,  # Ctrl-C must not reach it: the run still exports.
            )
        return self._child

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            with suppress(OSError, ValueError):
                child.communicate()

    def convert(self, source: str, target: Path, sparse: bool) -> None:
        request = json.dumps([source, str(target.absolute()), sparse])
        with self._lock:
            failure = self._ask(request)
            # The process may have gone idle at this moment, or been spoilt by an earlier model.
            failure = self._ask(request) if failure is None else failure
        if failure is None:
            raise ExportError("the converter crashed")
        if missing := sorted(set(re.findall(r"'tf\.(\w+)' op", failure))):
            raise ExportError(f"LiteRT has no builtin op for {', '.join(missing)}")
        if failure:
            raise ExportError(f"the converter failed: {gist(failure)}")

    def _ask(self, request: str) -> str | None:
        child, answer = self.start(), ""
        assert child.stdin is not None and child.stdout is not None
        try:
            with suppress(BrokenPipeError):
                print(request, file=child.stdin, flush=True)
                answer = child.stdout.readline()
        finally:
            if not answer:  # A late answer would be taken for that to the next request.
                self.stop()
        return json.loads(answer) if answer else None


CONVERTER = Converter()
atexit.register(CONVERTER.stop)
