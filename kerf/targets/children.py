"""Some work is done in a child process, which runs one function of Kerf's."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress

from kerf.utils.text import gist

_START = "import sys; sys.path[:] = sys.argv[1:]; from {0} import {1}; {1}()"
"""A script's folder, or the working one, would come first on the path and could shadow a module."""
_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
"""No child needs a GPU, and a second CUDA context would take memory from the run."""
_LINES_SHOWN = 2
"""The cause is at the end of what a process printed, after TensorFlow's own chatter."""


class Child:
    def __init__(self, module: str, function: str, environment: Mapping[str, str] | None) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START.format(module, function), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**(os.environ if environment is None else environment), **_NO_GPU},
            start_new_session=True,  # Ctrl-C must not reach it: the run still exports.
        )
        self._read = 0
        assert self._process.stdin is not None and self._process.stdout is not None
        self.requests, self.answers = self._process.stdin, self._process.stdout

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def printed(self) -> str:
        """Return what it has printed since the last call. Call this while it waits for work."""
        self._log.seek(self._read)
        text = self._log.read()
        self._read += len(text)
        return text.decode(errors="replace")

    def cause_of_end(self) -> str:
        """Say how the process ended, and what it printed last. Call this once its pipe closes."""
        code = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()[-_LINES_SHOWN:]
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return f"its process ended ({how})" + (f": {gist(' '.join(lines), 400)}" if lines else "")

    def stop(self) -> None:
        self._process.kill()
        with suppress(OSError, ValueError):
            self._process.communicate()
        self._log.close()
