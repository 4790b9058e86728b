"""Progress takes a training loop through its schedule: on time, resumable, alike in all workers."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kerf.core.execution import Execution
from kerf.recovery.step import Recipe
from kerf.utils.arrays import Array
from kerf.utils.bundles import digest

SAVE_SECONDS = 20.0
"""A killed run loses at most this much training, and saving costs a negligible share."""
_COOL_DOWN = 5.0
"""After Ctrl-C the rate falls to zero in these seconds, as a model taken mid-run is far worse."""


class Progress:
    def __init__(
        self,
        execution: Execution,
        recipe: Recipe,
        weights: Sequence[Any],
        averages: Sequence[Any],
        deadline: float,
    ) -> None:
        """Start from the chief's weights, or go on from a saved training that started from those.

        `averages` are the optimizer's variables.
        """
        self._execution, self.recipe, self._deadline = execution, recipe, deadline
        self._state = [*weights, *averages]
        assign(weights, execution.devices.share(values_of(weights)))
        self._start = digest([values_of(weights), recipe.steps])
        self.losses: list[float] = []
        self._place = self._step_seconds = 0.0
        self._last: float | None = None
        saved = execution.devices.share(execution.checkpoint.load(recipe.label))
        if saved and saved["start"] == self._start:
            assign(self._state, saved["state"])
        elif not (saved and saved["start"] is None and _taken_over(weights, saved["state"])):
            return
        self._place, self.losses = saved["place"], saved["losses"].tolist()

    def __iter__(self) -> Iterator[tuple[int, float]]:
        """Yield each step's number, and its place in the schedule, which runs ahead when late."""
        execution, label, steps = self._execution, self.recipe.label, self.recipe.steps
        saved_at, cooling = time.perf_counter(), False
        for step in execution.console.track(range(len(self.losses), steps), label):
            if self._place >= steps:
                break
            yield step, self._place
            self._place += 1
            interrupted = execution.clock.interrupted
            due = self._place >= steps or time.perf_counter() - saved_at > SAVE_SECONDS
            # After Ctrl-C the checkpoint stays at the last step of the whole schedule.
            if (due or interrupted) and not cooling:
                now = {"start": self._start, "place": self._place, "losses": np.array(self.losses)}
                execution.checkpoint.save(label, {**now, "state": values_of(self._state)})
                saved_at, cooling = time.perf_counter(), interrupted
            stride = self._stride(steps - self._place + 1, interrupted)
            if (stride := execution.devices.share(stride)) > 1:
                execution.clock.shorten(label)
                self._place += stride - 1

    def _stride(self, remaining: float, interrupted: bool) -> float:
        """Return how many of the `remaining` scheduled steps the last step has to stand for."""
        now = time.perf_counter()
        if interrupted:
            self._deadline = min(self._deadline, now + _COOL_DOWN)
        last, self._last = self._last, now
        if now >= self._deadline:
            return remaining
        if last is None:  # The first step also optimises the graph.
            return 1.0
        self._step_seconds = each = 0.9 * (self._step_seconds or now - last) + 0.1 * (now - last)
        return max(1.0, remaining * each / (self._deadline - now + each))


def _taken_over(weights: Sequence[Any], values: Sequence[Array]) -> bool:
    """Take the weights of a migrated training if they fit. Activations' ranges start anew."""
    weights = [weight for weight in weights if weight.name != "growth"]
    if fits := [tuple(x.shape) for x in weights] == [x.shape for x in values[: len(weights)]]:
        assign(weights, values[: len(weights)])
    return fits


def values_of(variables: Sequence[Any]) -> list[Array]:
    return [np.asarray(variable.numpy()) for variable in variables]


def assign(variables: Sequence[Any], values: Sequence[Array]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
