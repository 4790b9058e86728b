"""What is timed for TF-Serving runs on the kernels that a server would pick on this machine.

TensorFlow picks them once for a process. So where the command line has changed its choice, the
work goes to a second one, which adds some hundredths of a millisecond to each call.
"""

import atexit
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count

from kerf.core.errors import KerfError
from kerf.targets.children import Child
from kerf.utils.onednn import stock_environment
from kerf.utils.text import gist

Runner = Callable[[], object]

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
def _child() -> Child:
    child = Child(__name__, "serve", stock_environment())
    atexit.register(child.stop)
    return child


def _ask(key: int, make: Callable[[], Runner] | None = None, unused: Sequence[int] = ()) -> None:
    child = _child()
    try:
        pickle.dump((key, make, unused), child.requests)
        child.requests.flush()
        failure = pickle.load(child.answers)
    except (BrokenPipeError, EOFError):
        failure = child.cause_of_end()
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
