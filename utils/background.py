"""Some work runs beside the main thread's."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def in_background() -> Iterator[Executor]:
    """Yield one thread, so tasks never meet. After an error, those that wait are dropped."""
    pool = ThreadPoolExecutor(1)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
