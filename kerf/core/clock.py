"""The clock says when a run must stop: at its time limit, or on Ctrl-C."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Clock:
    end: float = math.inf
    """This is on the scale of `time.perf_counter`."""
    reserve: float = 0.0
    """Measuring and exporting are expected to take these seconds."""
    has_result: bool = False
    """Until the run has one, Ctrl-C simply aborts."""
    interrupted: bool = False
    shortened: list[str] = field(default_factory=list)
    """These stages were cut short."""

    def left(self) -> float:
        return self.end - self.reserve - time.perf_counter()

    def deadline(self, share: float = 1.0) -> float:
        """Return the end of a stage that may take this share of the time that is left."""
        return time.perf_counter() + share * self.left()

    def shorten(self, stage: str) -> None:
        if stage not in self.shortened:
            self.shortened.append(stage)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """The first Ctrl-C asks the stages to finish early, and the second aborts."""

        def on_interrupt(*_: object) -> None:
            again, self.interrupted = self.interrupted, True
            if again or not self.has_result:
                raise KeyboardInterrupt

        ours = threading.current_thread() is threading.main_thread()
        # A handler of the user's own stays.
        ours = ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if ours:
            signal.signal(signal.SIGINT, on_interrupt)
        try:
            yield
        finally:
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)
