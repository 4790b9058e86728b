"""The console shows progress, notes and warnings on standard error, and times each stage."""

import math
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

from kerf.utils.text import printable

T = TypeVar("T")
_BAR = "{desc:<12} {percentage:3.0f}%|{bar:24}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left]"
_COUNT = "{desc:<12} {n_fmt} [{elapsed}]"


class Console:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self.started = time.perf_counter()
        self.warnings: list[str] = []
        self.seconds: dict[str, float] = {}

    def say(self, text: str) -> None:
        if not self._quiet:
            tqdm.write(printable(text), file=sys.stderr)

    def warn(self, text: str) -> None:
        """Show a warning, even when quiet, and keep it for the report."""
        if text not in self.warnings:
            self.warnings.append(text)
            tqdm.write(f"warning: {printable(text)}", file=sys.stderr)

    def track(self, items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
        # A log file gets a line now and then, not ten a second.
        interval = 0.2 if sys.stderr.isatty() else 10.0
        total = len(items) if total is None and isinstance(items, list | range) else total
        return tqdm(
            items,
            label,
            math.inf if total is None else total,
            disable=self._quiet,
            bar_format=_COUNT if total is None else _BAR,
            mininterval=interval,
            delay=0.5,
        )

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Time a stage. One that runs within another counts for itself alone."""
        start = time.perf_counter() - sum(self.seconds.values())
        yield
        own = time.perf_counter() - sum(self.seconds.values()) - start
        self.seconds[stage] = self.seconds.get(stage, 0.0) + own
