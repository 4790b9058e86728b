"""Fits a training schedule into the time that is left."""

import time

_COOL_DOWN = 5.0
"""After Ctrl-C, the seconds in which the rate falls to zero. A model taken mid-run is far worse."""


class Pace:
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._last: float | None = None
        self._seconds = 0.0

    def stride(self, remaining: float, interrupted: bool) -> float:
        """After each step: how many of the `remaining` scheduled steps it has to stand for."""
        now = time.perf_counter()
        if interrupted:
            self._deadline = min(self._deadline, now + _COOL_DOWN)
        last, self._last = self._last, now
        if now >= self._deadline:
            return remaining
        if last is None:  # The first step also optimises the graph.
            return 1.0
        took = now - last
        self._seconds = 0.9 * (self._seconds or took) + 0.1 * took
        return max(1.0, remaining * self._seconds / (self._deadline - now + self._seconds))
