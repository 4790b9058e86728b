"""Functions are timed here, alone or against each other."""

import time
from collections.abc import Callable, Sequence

import numpy as np


def time_alternately(
    functions: Sequence[Callable[[], object]],
    seconds: float = 1.0,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Return the median milliseconds of each. They take turns, so a busy machine slows all."""
    for function in functions:
        function()
    times: list[list[float]] = [[] for _ in functions]
    end = time.perf_counter() + seconds
    while len(times[0]) < (6 if sum(times[0]) < seconds else 2) or time.perf_counter() < end:
        for function, record in zip(functions, times, strict=True):
            function()  # The other functions have emptied the CPU's caches.
            for _ in range(2):
                start = clock()
                function()
                record.append(clock() - start)
    return [1000 * float(np.median(record)) for record in times]


def fastest(function: Callable[[], object], seconds: float = 0.01) -> float:
    """Return the milliseconds of the quickest of several calls."""
    function()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)
