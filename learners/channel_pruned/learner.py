"""Each group of coupled channels is a unit, whose level is how many of them it keeps."""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from kerf.core.errors import KerfError
from kerf.core.execution import resumable
from kerf.core.report import LearnerFigures
from kerf.core.space import Choice, Space, Unit
from kerf.evaluation.divergence import closest
from kerf.learners.base import BaseLearner, Levels
from kerf.learners.channel_pruned.ranking import Ranking, producers
from kerf.learners.channel_pruned.space import ChannelSpace
from kerf.nets.blocks import bottlenecks
from kerf.nets.channels.branches import find_branches, without_branches
from kerf.nets.channels.coupling import Coupling, Group
from kerf.nets.channels.masking import ChannelMasker
from kerf.nets.graph import Step
from kerf.nets.kernels import Kernel, find_kernels
from kerf.nets.net import Net
from kerf.nets.tree import Hook
from kerf.recovery.compressed import Compressed
from kerf.recovery.hints import Hint, stage_ends
from kerf.refit.elimination import without_rows
from kerf.refit.refitter import Fit, Purpose, Refitter, within_constraint
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array

_RATE_FACTOR = 0.7
"""The refit has already moved every weight that stays, so they need less than under a mask."""


class ChannelPruned(BaseLearner):
    @dataclass(frozen=True)
    class Options(BaseLearner.Options):
        channel_criterion: str
        channel_multiple: int | None

    level_name = "channels"
    for_integer_kernels = False
    """Widths are then multiples of what integer kernels take at once."""
    for_ram = False
    """Widths then go in half steps, as one channel of a large map is a large part of the RAM."""

    def prepare(self) -> None:
        job = self.job
        if job.net.graph is None:
            raise KerfError(
                "channel-pruned reads a model's graph, and this subclassed model could not be "
                "opened. Rebuild it as a Functional model, or use a learner that takes it: "
                "weight-sparse, uniform-quant, mixed-quant, non-uniform-quant or full-prec."
            )
        self.coupling = Coupling(job.net, job.left_alone)
        self.skipped = {**find_kernels(job.net)[1], **self.coupling.pinned}
        if not self.coupling.groups or not job.profile.flops:
            raise self.refusal("channels that can be removed")
        self._branches: dict[str, str] = {}
        if job.net.origin is not None:
            self._branches = find_branches(job.net, job.kernels, self.coupling)
        self.for_ram = bool(self.budgets.max_ram) and not self.budgets.keep_latency
        self.refits = self.options.channel_criterion != "l1"

    @cached_property
    def _channels(self) -> ChannelSpace:
        units, tiles = [*map(self._unit, self.coupling.groups)], not self.options.channel_multiple
        return ChannelSpace(self.job, self.coupling, units, self.budgets, self.deployment, tiles)

    def make_space(self) -> Space:
        return self._channels.space

    def _unit(self, group: Group) -> Unit:
        size = len(group.channels)
        kernels = producers(self.coupling, group)
        weights = [weight for weight, _ in kernels]
        # Rounding applies to a layer's real width, of which one tied channel may be several.
        each = min(repeats for _, repeats in kernels)
        heads = group.name.endswith("/heads")
        fast = _fast_multiple(size * each, self.for_integer_kernels)
        fast = max(fast // 2, 1) if self.for_ram else fast
        multiple = 1 if heads else self.options.channel_multiple or fast
        timed = self.for_integer_kernels or self.budgets.keep_latency
        arena = self.deployment.target.arena if timed else None
        step = multiple // math.gcd(multiple, each)
        levels = sorted({size, *range(step, size, step)}, reverse=True)
        if arena and not self.options.channel_multiple:
            # A part of a second block of channels takes as long as all of it, or longer.
            block = arena.channel_multiple
            levels = [n for n in levels if n == size or n * each < block or not n * each % block]
        levels += [0] * (group.name in self._branches)
        kept = tuple(max(level, 0.25) / size for level in levels)  # Searches take its logarithm.
        stride = next((k.stride for k in self.job.kernels if k.variable is weights[0]), 1)
        kind = "heads" if heads else "channels"
        return Unit(
            group.name, kind, weights, tuple(levels), kept, stride, level_name=self.level_name
        )

    def broken_rule(self, unit: Unit, level: float) -> str | None:
        least = int(unit.name not in self._branches)
        rule = f"{unit.name!r} keeps a whole number of channels from {least} to {unit.levels[0]}"
        return None if level in range(least, int(unit.levels[0]) + 1) else rule

    @cached_property
    def _ranking(self) -> Ranking:
        return Ranking(self.job.kernels, self.coupling)

    @cached_property
    def _ranked(self) -> list[tuple[Array, Array]]:
        self.calibration.hold_all()  # A group's readers may lie anywhere in the model.
        with self.execution.console.timed("rank"):
            groups = self.execution.console.track(self.coupling.groups, "rank")
            return [self._rank(group.name) for group in groups]

    @resumable("rank")
    def _rank(self, name: str) -> tuple[Array, Array]:
        group = next(group for group in self.coupling.groups if group.name == name)
        return self._ranking.rank(group, self.calibration, self.options.channel_criterion)

    @cached_property
    def _masker(self) -> ChannelMasker:
        return ChannelMasker(self.coupling, self.scorer.net, handled=self._ranking.rows)

    def _counts(self, levels: Levels) -> Array:
        return np.array([int(levels.get(u.name, u.levels[0])) for u in self.units])

    def keep(self, counts: Array) -> Array:
        """Return a flag for each channel of the model, where each group keeps this many."""
        keep = np.ones(self.coupling.size, dtype=bool)
        for group, (order, _), count in zip(
            self.coupling.groups, self._ranked, counts, strict=True
        ):
            keep[group.channels[order[: len(order) - count]]] = False
        return keep

    def load_kept(self, keep: Array, but: Container[str] = ()) -> dict[str, list[int]]:
        """Return the rows that each kernel loses. Those in `but` are left to the caller."""
        rows = {path: np.flatnonzero(~keep[each]) for path, each in self._ranking.rows.items()}
        for path, removed in rows.items():
            if path not in but:
                self.scorer.load(path, removed.tobytes(), partial(self._without, path, removed))
        self._masker.mask(keep)
        return {path: removed.tolist() for path, removed in rows.items()}

    def _without(self, path: str, removed: Array) -> Array:
        matrix = self.scorer.originals[path]
        if self.refits:
            return without_rows(matrix, self.calibration[path], removed)
        return matrix * ~np.isin(np.arange(matrix.shape[1]), removed)[:, None]

    def levels_of(self, choice: Choice) -> dict[str, float]:
        return self.space.levels(self._channels.filled(choice))

    def load(self, choice: Choice) -> None:
        self.load_kept(self.keep(self._counts(self.levels_of(choice))))

    def changed_kernels(self, unit: int) -> list[str]:
        channel = self.coupling.groups[unit].channels[0]
        return [path for path, channels in self._ranking.rows.items() if channel in channels]

    def scoring_hooks(self) -> list[tuple[Any, Hook]]:
        return self._masker.hooks

    def errors(self, unit: int) -> Array:
        levels = np.array(self.units[unit].levels)
        return self._ranked[unit][1][levels[0] - levels]

    def rankings(self) -> Mapping[str, list[Array]]:
        magnitudes = []
        for unit, group in zip(self.units, self.coupling.groups, strict=True):
            norms = self._ranking.norms[group.channels]
            last = np.maximum(len(norms) - np.array(unit.levels) - 1, 0)
            magnitudes.append(np.sort(norms / (norms.mean() + 1e-30))[last])
        errors = [np.diff(self.errors(unit), prepend=0) for unit in range(len(magnitudes))]
        return {"magnitude": magnitudes, "error": errors}

    def aim_at(self, budget: float) -> None:
        super().aim_at(budget)
        self._channels.fills = False

    def final_levels(self, choice: Choice) -> dict[str, float]:
        def measure(counts: Array) -> float | None:
            return self.deployment.measured_share(self.narrowed(counts, self.job.net))

        return self.space.levels(self._channels.finish(choice, measure))

    def apply(self, levels: Levels) -> Compressed:
        counts = self._counts(levels)
        self.load_kept(self.keep(counts))
        keep, dropped = self.keep(np.maximum(counts, 1)), self._dropped(counts)
        net = self.coupling.cut(self.job.net, keep, weights_from=self.scorer.net)
        for weight in (each for each in net.model.weights if each.constraint and not keep.all()):
            weight.assign(within_constraint(weight, weight.numpy()))
        if self.refits and not keep.all():
            net = closest(self.job, [net, self._refitted_in_order(net, keep, dropped)])
        net = without_branches(net, dropped)
        figures: LearnerFigures = {"budgets": self._channels.gaps(counts)}
        graph = self.job.net.graph
        assert graph is not None
        hints, kept = (self._hints(keep, find(graph)) for find in (stage_ends, bottlenecks))
        return Compressed(
            net, figures=figures, rate_factor=_RATE_FACTOR, hints=hints, channels=kept
        )

    def narrowed(self, counts: Array, weights_from: Net) -> Net:
        """Return a net of these widths, with no refit."""
        net = self.coupling.cut(self.job.net, self.keep(np.maximum(counts, 1)), weights_from)
        return without_branches(net, self._dropped(counts))

    def _dropped(self, counts: Array) -> list[str]:
        groups = zip(self.coupling.groups, counts, strict=True)
        return [self._branches[group.name] for group, count in groups if not count]

    def _hints(self, keep: Array, steps: Iterable[Step]) -> dict[str, Hint]:
        coupling = self.coupling
        return {
            step.path: Hint(found.axis, np.flatnonzero(keep[coupling.label[found.numbers]]))
            for step in steps
            if (found := coupling.trace.tensors.get(step.outputs[0]))
        }

    def _refitted_in_order(self, start: Net, keep: Array, dropped: Container[str]) -> Net:
        columns = {}
        net = start.copy()
        for old, new in zip(self.job.kernels, find_kernels(net)[0], strict=True):
            groups, _, outputs = old.layout.shape
            places = np.arange(groups * outputs, dtype=np.int32).reshape(groups, 1, outputs)
            spread = old.from_matrix(np.broadcast_to(places, old.layout.shape))
            narrowed = new.to_matrix(self.coupling.narrowed(old.path, spread, keep))
            columns[old.path] = narrowed[:, 0].ravel()
        free = [k.path for k in self.job.kernels if k.layer_path not in self.job.left_alone]
        refitter = Refitter(self.job, self.calibration, self.execution)

        def solve(purpose: Purpose, kernel: Kernel, matrix: Array, statistics: Statistics) -> Fit:
            return Fit(0 * matrix if kernel.path in dropped else matrix)

        refitter.in_order(net, dict.fromkeys(free, 0.0), solve, columns)
        return net


def _fast_multiple(width: int, integers: bool) -> int:
    """Vector units take 4 to 16 floats at a time, or 8 integers. Narrow layers need finer steps."""
    for least, multiple in ((128, 16), (16 if integers else 64, 8), (16, 4), (8, 2)):
        if width >= least:
            return multiple
    return 1
