"""The learner: one unit for each group of coupled channels, whose level is how many it keeps."""

import math
from collections.abc import Container, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from kerf.core.errors import KerfError
from kerf.core.space import Choice, Score, Unit
from kerf.core.workload import Cost
from kerf.evaluation.subject import Job
from kerf.learners.base import Compressed, SearchingLearner
from kerf.learners.channel_pruned.budgets import Budgets
from kerf.learners.channel_pruned.ranking import Ranking, producers
from kerf.learners.scorer import Scorer, closest
from kerf.nets.channels.coupling import Coupling, Group
from kerf.nets.channels.silencing import Silencer
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.nets.tree import Hook
from kerf.recovery.hints import Hint, stage_ends
from kerf.refit.elimination import refit
from kerf.refit.walker import refit_in_order
from kerf.utils.arrays import Array

_RATE_FACTOR = 0.7


class ChannelPruned(SearchingLearner):
    level_title = "channels"

    def __init__(self, job: Job, cost: Cost, for_integer_time: bool = False) -> None:
        super().__init__(job, cost)
        self._for_integer_time = for_integer_time
        if job.net.graph is None:
            raise KerfError(
                "channel-pruned reads a model's graph, and a subclassed model has none. Rebuild it "
                "as a Functional model, or use a learner that takes it: weight-sparse, "
                "uniform-quant, mixed-quant, non-uniform-quant or full-prec."
            )
        self.coupling = coupling = Coupling(job.net, job.left_alone)
        self.skipped = {**find_kernels(job.net)[1], **coupling.pinned}
        if not coupling.groups or not job.profile.flops:
            reasons = "".join(f" {name}: {why}." for name, why in list(self.skipped.items())[:3])
            raise KerfError(f"The model has no channels that can be removed.{reasons}")
        units = [self._unit(group) for group in coupling.groups]
        self._budgets = Budgets(job, coupling, units, cost)
        self.space = self._budgets.space
        self._alone: dict[tuple[int, int], Score] = {}

    def _unit(self, group: Group) -> Unit:
        size = len(group.channels)
        kernels = producers(self.coupling, group)
        weights = [weight for weight, _ in kernels]
        # Rounding applies to a layer's real width, of which one tied channel may be several.
        each = min(repeats for _, repeats in kernels)
        heads = group.name.endswith("/heads")
        fast = _fast_multiple(size * each, self._for_integer_time)
        multiple = 1 if heads else self.job.settings.channel_multiple or fast
        step = multiple // math.gcd(multiple, each)
        levels = sorted({size, *range(step, size, step)}, reverse=True)
        kept = tuple(level / size for level in levels)
        stride = next((k.stride for k in self.job.kernels if k.variable is weights[0]), 1)
        return Unit(
            group.name, "heads" if heads else "channels", weights, tuple(levels), kept, stride
        )

    def check(self, levels: Mapping[str, float]) -> None:
        super().check(levels)
        for unit in self.space.units:
            if levels.get(unit.name, 1) not in range(1, int(unit.levels[0]) + 1):
                raise KerfError(
                    f"In the plan, {unit.name!r} keeps a whole number of channels from 1 to "
                    f"{unit.levels[0]}; got {levels[unit.name]}."
                )

    @cached_property
    def scorer(self) -> Scorer:
        """Lost channels shift each output's mean, and the refit in order always puts that back."""
        return Scorer(self.job, self.statistics, self._refits)

    @property
    def _refits(self) -> bool:
        return self.job.settings.channel_criterion != "l1"

    @cached_property
    def _ranking(self) -> Ranking:
        with self.job.console.timed("rank"):
            return Ranking(self.job, self.coupling, self.statistics)

    @cached_property
    def _silencer(self) -> Silencer:
        return Silencer(self.coupling, self.scorer.net, handled=self._ranking.rows)

    def _counts(self, levels: Mapping[str, float]) -> Array:
        return np.array([int(levels.get(u.name, u.levels[0])) for u in self.space.units])

    def keep(self, counts: Array) -> Array:
        """A flag for each channel of the model, where each group keeps this many."""
        return self._ranking.keep(counts)

    def load_kept(self, keep: Array, but: Container[str] = ()) -> dict[str, list[int]]:
        """Returns the rows that each kernel loses. Those in `but` are left to the caller."""
        rows = {path: np.flatnonzero(~keep[each]) for path, each in self._ranking.rows.items()}
        for path, removed in rows.items():
            if path not in but:
                self.scorer.load(path, removed.tobytes(), partial(self._without, path, removed))
        self._silencer.silence(keep)
        return {path: removed.tolist() for path, removed in rows.items()}

    def _without(self, path: str, removed: Array) -> Array:
        matrix = self.scorer.originals[path]
        if self._refits:
            return refit(matrix, self.statistics[path], removed)
        return matrix * ~np.isin(np.arange(matrix.shape[1]), removed)[:, None]

    def load(self, choice: Choice) -> None:
        self.load_kept(self.keep(self._counts(self.space.levels(self._budgets.filled(choice)))))

    def divergence(self, choice: Choice, limit: float = math.inf) -> Score:
        """The geometric mean of the plan's divergence, and of the sum of its groups' own.

        The first overrates early errors, which compound in a roll-out but not under the refit in
        order. The second needs a pass for each level, so it is left out where there are many.
        """
        if not self._refits or 2 * self.space.harshest.sum() > self.job.rollouts:
            return super().divergence(choice, limit)
        cuts = [(unit, level) for unit, level in enumerate(self._budgets.filled(choice)) if level]
        if len(cuts) == 1:
            return self._score_alone(*cuts[0])
        summed = max(sum(self._score_alone(*cut).whole for cut in cuts), 1e-12)
        together = super().divergence(choice, limit**2 / summed)
        return Score(*(math.sqrt(max(value, 0) * summed) for value in together))

    def _score_alone(self, unit: int, level: int) -> Score:
        if (unit, level) not in self._alone:
            group = self.space.units[unit]
            self.load_kept(self.keep(self._counts({group.name: group.levels[level]})))
            self._alone[unit, level] = self.scorer.divergence(self.scoring_hooks())
        return self._alone[unit, level]

    def scoring_hooks(self) -> list[tuple[Any, Hook]]:
        return self._silencer.hooks

    def errors(self, unit: int) -> Array:
        levels = np.array(self.space.units[unit].levels)
        return self._ranking.errors[unit][levels[0] - levels]

    def rankings(self) -> Mapping[str, list[Array]]:
        magnitudes = []
        for unit, norms in zip(self.space.units, self._ranking.norms, strict=True):
            last = np.maximum(len(norms) - np.array(unit.levels) - 1, 0)
            magnitudes.append(np.sort(norms / (norms.mean() + 1e-30))[last])
        errors = [np.diff(self.errors(unit), prepend=0) for unit in range(len(magnitudes))]
        return {"global magnitude": magnitudes, "global error": errors}

    def aim_at(self, budget: float) -> None:
        super().aim_at(budget)
        self._budgets.fills = False

    def levels(self, choice: Choice) -> dict[str, float]:
        def measure(counts: Array) -> float | None:
            keep = self.keep(counts)
            return self.cost.measured_share(self.coupling.cut(self.job.net, keep))

        return self.space.levels(self._budgets.finish(choice, measure))

    def apply(self, levels: Mapping[str, float]) -> Compressed:
        counts = self._counts(levels)
        keep = self.keep(counts)
        self.load_kept(keep)
        net = self.coupling.cut(self.job.net, keep, weights_from=self.scorer.net)
        if self._refits and not keep.all():
            net = closest(self.job, [net, self._refitted_in_order(net, keep)])
        figures = {"budgets": self._budgets.gaps(counts)}
        return Compressed(net, figures=figures, rate_factor=_RATE_FACTOR, hints=self._hints(keep))

    def _hints(self, keep: Array) -> dict[str, Hint]:
        assert self.job.net.graph is not None
        coupling = self.coupling
        return {
            step.path: Hint(found.axis, np.flatnonzero(keep[coupling.label[found.numbers]]))
            for step in stage_ends(self.job.net.graph)
            if (found := coupling.trace.tensors.get(step.outputs[0]))
        }

    def _refitted_in_order(self, start: Net, keep: Array) -> Net:
        columns = {}
        net = start.copy()
        for old, new in zip(self.job.kernels, find_kernels(net)[0], strict=True):
            groups, _, outputs = old.layout.shape
            places = np.arange(groups * outputs, dtype=np.int32).reshape(groups, 1, outputs)
            spread = old.from_matrix(np.broadcast_to(places, old.layout.shape))
            columns[old.path] = new.to_matrix(self.coupling.narrowed(old.path, spread, keep))[
                :, 0
            ].ravel()
        free = [k.path for k in self.job.kernels if k.layer_path not in self.job.left_alone]
        as_found = dict.fromkeys(free, lambda kernel, matrix, statistics: (matrix, None))
        refit_in_order(self.job, net, self.statistics, as_found, columns)
        return net


def _fast_multiple(width: int, integers: bool) -> int:
    """Vector units take 4 to 16 floats at a time, or 8 integers. Narrow layers need finer steps."""
    for least, multiple in ((128, 16), (16 if integers else 64, 8), (16, 4), (8, 2)):
        if width >= least:
            return multiple
    return 1
