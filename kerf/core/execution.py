"""A stage runs with a console, devices, a clock and a checkpoint, which wrap it from outside."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

from kerf.core.checkpoint import Checkpoint, Section
from kerf.core.clock import Clock
from kerf.core.devices import Devices
from kerf.utils.console import Console

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Execution:
    console: Console = field(default_factory=partial(Console, quiet=True))
    devices: Devices = field(default_factory=Devices)
    clock: Clock = field(default_factory=Clock)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)

    def section(self, name: str) -> "Execution":
        """Return the same with a section of the checkpoint to itself, if it has a name."""
        return replace(self, checkpoint=Section(self.checkpoint, name)) if name else self

    def must_stop(self, needed: float = 0.0) -> bool:
        """Say, alike in all workers, whether Ctrl-C came or fewer seconds are left than needed."""
        return self.devices.share(self.clock.interrupted or self.clock.left() < needed)


def resumable(label: str) -> Callable[[Method], Method]:
    """Keep a method's results, by its arguments, in the checkpoint of `self.execution`."""

    def wrap(method: Method) -> Method:
        @wraps(method)
        def wrapper(self: Any, *args: Any) -> Any:
            key = (label, *args) if args else label
            return self.execution.checkpoint.remember(key, partial(method, self, *args))

        return cast(Method, wrapper)

    return wrap


def decided_by_chief(method: Method) -> Method:
    """Give all workers the chief's result of a method that depends on the machine."""

    @wraps(method)
    def wrapper(self: Any, *args: Any) -> Any:
        return self.execution.devices.share(method(self, *args))

    return cast(Method, wrapper)
