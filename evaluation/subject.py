"""Everything that a learner works from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from kerf.config.settings import Settings
from kerf.core.checkpoint import Checkpoint, Section
from kerf.core.clock import Clock
from kerf.core.data import Data, Samples
from kerf.core.devices import Devices
from kerf.core.errors import KerfError
from kerf.evaluation.task import Task
from kerf.nets.kernels import Kernel, find_kernels
from kerf.nets.net import Net
from kerf.nets.profile import Profile, profile
from kerf.nets.speedups import cpu_has_bfloat16
from kerf.nets.tree import matches
from kerf.utils.arrays import Array
from kerf.utils.console import Console
from kerf.utils.text import suggestion


@dataclass(frozen=True, eq=False)
class Job:
    net: Net
    """Kerf's copy of the original, or an earlier stage's result. Nothing changes its weights."""
    task: Task
    data: Data
    settings: Settings
    console: Console
    devices: Devices = field(default_factory=Devices)
    clock: Clock = field(default_factory=Clock)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    original: Net | None = None
    """Set where `net` is an earlier stage's result."""
    planned: bool = False
    """Whether `auto` has chosen this stage's levels."""

    @property
    def teacher(self) -> Net:
        return self.original or self.net

    @property
    def levels_given(self) -> bool:
        return self.planned or bool(self.settings.plan)

    def with_fields(self, **fields: Any) -> "Job":
        job = replace(self, **fields)
        if job.net is self.net:
            vars(job).update(profile=self.profile, kernels=self.kernels)  # Both are slow to find.
        return job

    def changed(self, section: str = "", net: Net | None = None, **settings: Any) -> "Job":
        """With other settings, its own section of the checkpoint, or a later net."""
        return self.with_fields(
            settings=replace(self.settings, **settings),
            checkpoint=Section(self.checkpoint, section) if section else self.checkpoint,
            **({} if net is None else {"net": net, "original": self.teacher}),
        )

    def planned_for(self, learner: str, net: Net | None = None) -> "Job":
        """For a stage of `auto`. Of the budgets, it has only that which trimming can keep."""
        limit = self.settings.max_bytes if self.settings.deploy == "packed" else None
        job = self.with_fields(planned=True)
        return job.changed("", net, learner=learner, max_bytes=limit, keep_latency=None)

    @cached_property
    def profile(self) -> Profile:
        return profile(self.net, self.data.train.take(slice(1)).inputs)

    @cached_property
    def kernels(self) -> list[Kernel]:
        return find_kernels(self.net)[0]

    @cached_property
    def left_alone(self) -> dict[str, str]:
        """The layers that the user ruled out, by path, each with the reason."""
        reasons = {}
        for pattern in self.settings.skip_layers:
            paths = [path for path in self.net.layers if path and matches(path, pattern)]
            if not paths:
                raise KerfError(
                    f"--skip_layers {pattern!r} matches no layer of the model."
                    + suggestion(pattern, self.net.layers)
                )
            reasons.update(dict.fromkeys(paths, "--skip_layers names it"))
        if self.settings.skip_first_last:
            for kernel in self.kernels[:1] + self.kernels[-1:]:
                reasons[kernel.layer_path] = "--skip_first_last leaves it alone"
        return reasons

    @cached_property
    def precision(self) -> str:
        if self.settings.precision != "auto":
            return self.settings.precision
        # In a tiny net the casts cost more than the arithmetic saves.
        return "bfloat16" if self.profile.flops > 10_000_000 and cpu_has_bfloat16() else "float32"

    @cached_property
    def calibration_samples(self) -> Samples:
        count = self.settings.calibration_samples or self._affordable(5e11, 32, 1024)
        return self.data.train.draw(count, self.settings.seed, "calibration")

    @property
    def range_samples(self) -> Samples:
        """For the ranges of activations, which need fewer samples than a refit does."""
        return self.calibration_samples.select(slice(self.settings.calibration_samples or 256))

    @cached_property
    def score_samples(self) -> Samples:
        count = self.settings.score_samples or self._affordable(4e10, 8, 256)
        return self.data.validation.draw(count, self.settings.seed, "score")

    @property
    def latency_inputs(self) -> Sequence[Array]:
        samples = self.data.validation
        return samples.take(np.arange(self.settings.latency_batch) % len(samples)).inputs

    @property
    def rollouts(self) -> int:
        return self.settings.rollouts or self._affordable(8e12 / len(self.score_samples), 30, 200)

    @property
    def finetune_steps(self) -> int:
        if self.settings.finetune_steps is not None:
            return self.settings.finetune_steps
        return min(1400, self.steps_for(epochs=20))

    def steps_for(self, epochs: int) -> int:
        return max(epochs * len(self.data.train) // self.settings.batch_size, 100)

    def evaluate(self, net: Net, samples: Samples, label: str) -> float:
        return self.task.evaluate(net.predict, self.batches(samples, label), self.teacher.predict)

    def batches(self, samples: Samples, label: str) -> Iterable[object]:
        size = self.profile.batch_size()
        return self.console.track(samples.batches(size), label, -(-len(samples) // size))

    def _affordable(self, flops: float, least: int, most: int) -> int:
        """How many forward passes these FLOPs pay for. Counting, unlike timing, repeats."""
        return int(np.clip(flops / max(self.profile.flops, 1), least, most))
