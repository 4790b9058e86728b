"""What is timed for TF-Serving runs on a server's own kernels, and on --latency_threads.

TensorFlow picks its kernels and its pool of threads once for a process. So the work goes to a
second one, which adds some hundredths of a millisecond to each call.
"""

import atexit
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from kerf.core.errors import KerfError
from kerf.targets.children import Child
from kerf.utils.onednn import stock_environment
from kerf.utils.text import gist

Runner = Callable[[], object]

_POOL = "TF_NUM_INTRAOP_THREADS"
_OWN_POOLS = {"TF_OVERRIDE_GLOBAL_THREADPOOL": "1"}
"""With this, each session has a pool of the size that its config asks for."""


class TimingProcess:
    def __init__(self) -> None:
        self._child: Child | None = None
        self._keys = count()
        self._unused: list[int] = []

    def prepare(self) -> None:
        """Start the process if it is likely to be needed, so that it loads beside other work."""
        if stock_environment() is not None or _POOL not in os.environ:
            self._started()

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.stop()

    def runner(self, make: Callable[[int], Runner], threads: int) -> Runner:
        """Return a stand-in for `make(threads)`. The function must pickle."""
        if stock_environment() is None and _own_threads() == str(threads):
            return make(threads)
        key, unused = next(self._keys), [self._unused.pop() for _ in range(len(self._unused))]
        self._ask(key, partial(make, threads), unused)
        run = partial(self._ask, key)
        weakref.finalize(run, self._unused.append, key)
        return run

    def _started(self) -> Child:
        if self._child is None or not self._child.is_running:
            self.stop()
            self._child = Child(
                __name__, "serve", {**(stock_environment() or os.environ), **_OWN_POOLS}
            )
        return self._child

    def _ask(
        self, key: int, make: Callable[[], Runner] | None = None, unused: Sequence[int] = ()
    ) -> None:
        child, answer = self._started(), None
        try:
            pickle.dump((key, make, unused), child.requests)
            child.requests.flush()
            failure = answer = pickle.load(child.answers)
        except (BrokenPipeError, EOFError):
            failure = child.cause_of_end()
        finally:
            if answer is None:  # A late answer would be taken for that to the next request.
                self.stop()
        if failure:
            raise KerfError(
                f"Can't time TensorFlow: {failure}. To time it in Kerf's own process, set "
                f"TF_ENABLE_ONEDNN_OPTS=0, and {_POOL} to the value of --latency_threads."
            )


TIMING = TimingProcess()
atexit.register(TIMING.stop)


def _own_threads() -> str | None:
    """Return the size of this process's pool, if the user has set one."""
    import tensorflow as tf

    chosen = tf.config.threading.get_intra_op_parallelism_threads()
    return str(chosen) if chosen else os.environ.get(_POOL)


def serve() -> None:
    answers, runners = os.fdopen(os.dup(1), "wb", buffering=0), dict[int, Runner]()
    os.dup2(2, 1)
    import kerf.targets.serving.session  # noqa: F401  It loads TensorFlow while the run goes on.

    while True:
        try:
            key, make, unused = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        for each in unused:
            runners.pop(each, None)
        try:
            if make is not None:
                runners[key] = make()
            elif key in runners:
                runners[key]()
            else:
                raise LookupError("its process has ended since the file was loaded")
            pickle.dump("", answers)
        except Exception as error:
            pickle.dump(gist(error) or type(error).__name__, answers)
