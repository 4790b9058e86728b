"""What is timed for TF-Serving runs on the kernels that a server would pick on this machine.

TensorFlow picks them once for a process. So where the command line has changed its choice, the
work goes to a second one, which adds some hundredths of a millisecond to each call.
"""

import atexit
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count

from kerf.core.errors import KerfError
from kerf.utils.onednn import stock_environment
from kerf.utils.text import gist

Runner = Callable[[], object]

_START = "import sys; sys.path[:] = sys.argv[1:]; from {} import serve; serve()"
_keys = count()
_unused: list[int] = []


def on_stock_kernels(make: Callable[..., Runner], *args: object) -> Runner:
    """Return a stand-in for `make(*args)`. The function and its arguments must pickle."""
    if stock_environment() is None:
        return make(*args)
    key, unused = next(_keys), [_unused.pop() for _ in range(len(_unused))]
    _ask(key, partial(make, *args), unused)
    run = partial(_ask, key)
    weakref.finalize(run, _unused.append, key)
    return run


@cache
def _child() -> "subprocess.Popen[bytes]":
    child = subprocess.Popen(
        [sys.executable, "-c", _START.format(__name__), *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=stock_environment(),
        start_new_session=True,  # Ctrl-C must not reach it: the run still measures its files.
    )
    atexit.register(child.kill)
    return child


def _ask(key: int, make: Callable[[], Runner] | None = None, unused: Sequence[int] = ()) -> None:
    child = _child()
    assert child.stdin is not None and child.stdout is not None
    try:
        pickle.dump((key, make, unused), child.stdin)
        child.stdin.flush()
        failure = pickle.load(child.stdout)
    except (OSError, EOFError):
        failure = "its process ended"
    if failure:
        raise KerfError(
            f"Can't time TensorFlow: {failure}. Set TF_ENABLE_ONEDNN_OPTS=0 to time it in Kerf's "
            "own process."
        )


def serve() -> None:
    answers, runners = os.fdopen(os.dup(1), "wb", buffering=0), dict[int, Runner]()
    os.dup2(2, 1)
    while True:
        try:
            key, make, unused = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        for each in unused:
            del runners[each]
        try:
            if make is None:
                runners[key]()
            else:
                runners[key] = make()
            pickle.dump("", answers)
        except Exception as error:
            pickle.dump(gist(error) or type(error).__name__, answers)
