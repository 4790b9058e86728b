"""The subject is the model that is being compressed, with its teacher, its task and its data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kerf.core.data import Batch, Data, Samples
from kerf.core.errors import KerfError
from kerf.evaluation.task import Predict, Task
from kerf.nets.kernels import Kernel, find_kernels
from kerf.nets.net import Net
from kerf.nets.profile import Profile, profile
from kerf.nets.speedups import cpu_has_bfloat16
from kerf.nets.tree import matches
from kerf.utils.console import Console
from kerf.utils.text import suggestion


@dataclass(frozen=True)
class SubjectOptions:
    skip_layers: tuple[str, ...]
    skip_first_last: bool
    precision: str
    calibration_samples: int | None
    score_samples: int | None
    seed: int


@dataclass(frozen=True, eq=False)
class Subject:
    net: Net
    """This is a copy of the original, or an earlier stage's result. Its weights never change."""
    teacher: Net
    task: Task
    data: Data
    options: SubjectOptions

    def with_net(self, net: Net) -> "Subject":
        return replace(self, net=net)

    @cached_property
    def profile(self) -> Profile:
        return profile(self.net, self.data.train.take(slice(1)).inputs)

    @cached_property
    def kernels(self) -> list[Kernel]:
        return find_kernels(self.net)[0]

    @cached_property
    def left_alone(self) -> dict[str, str]:
        """Return the layers that the user ruled out, by path, each with the reason."""
        reasons = {}
        for pattern in self.options.skip_layers:
            paths = [path for path in self.net.layers if path and matches(path, pattern)]
            if not paths:
                raise KerfError(
                    f"--skip_layers {pattern!r} matches no layer of the model."
                    + suggestion(pattern, self.net.layers)
                )
            reasons.update(dict.fromkeys(paths, "--skip_layers names it"))
        if self.options.skip_first_last:
            for kernel in self.kernels[:1] + self.kernels[-1:]:
                reasons[kernel.layer_path] = "--skip_first_last leaves it alone"
        return reasons

    @cached_property
    def precision(self) -> str:
        if self.options.precision != "auto":
            return self.options.precision
        # In a tiny net the casts cost more than the arithmetic saves.
        return "bfloat16" if self.profile.flops > 10_000_000 and cpu_has_bfloat16() else "float32"

    @cached_property
    def calibration_samples(self) -> Samples:
        # The FLOPs are some ten seconds of a CPU, and the refit repeats them a few times.
        count = self.options.calibration_samples or self.affordable(5e11, 32, 1024)
        return self.data.train.draw(count, self.options.seed, "calibration")

    @property
    def range_samples(self) -> Samples:
        """Return those for the ranges of activations, which need fewer than a refit does."""
        return self.calibration_samples.select(slice(self.options.calibration_samples or 256))

    @cached_property
    def score_samples(self) -> Samples:
        # The FLOPs are under a second of a CPU, and every roll-out pays them.
        count = self.options.score_samples or self.affordable(4e10, 8, 256)
        return self.data.validation.draw(count, self.options.seed, "score")

    def batches(self, samples: Samples) -> Iterator[Batch]:
        return samples.batches(self.profile.batch_size())

    def evaluate(
        self, predict: Predict, samples: Samples, console: Console | None = None, label: str = ""
    ) -> float:
        """Return the metric of a model or a loaded file. A console shows the progress."""
        count = -(-len(samples) // self.profile.batch_size())
        batches = (console or Console(quiet=True)).track(self.batches(samples), label, count)
        return self.task.evaluate(predict, batches, self.teacher.predict)

    def affordable(self, flops: float, least: int, most: int) -> int:
        """Return how many forward passes these FLOPs pay for. Counting, unlike timing, repeats."""
        return int(np.clip(flops / max(self.profile.flops, 1), least, most))
