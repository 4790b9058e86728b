"""The joint search: a unit for each group of channels, and up to two for each kernel.

It only plans. The plan that wins runs as a chain of the other learners.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from kerf.core.errors import KerfError
from kerf.core.quantized import FLOAT_BITS
from kerf.core.space import Choice, Space, Unit
from kerf.core.workload import Cost
from kerf.evaluation.subject import Job
from kerf.learners.base import Compressed, SearchingLearner
from kerf.learners.channel_pruned.learner import ChannelPruned
from kerf.learners.joint.prices import Bytes, Joint, Time
from kerf.learners.joint.solver import Solver
from kerf.learners.quantization.budgets import WIDTHS
from kerf.learners.quantization.learner import UniformQuant
from kerf.learners.scorer import Scorer
from kerf.nets.kernels import Kernel
from kerf.nets.tree import Hook
from kerf.refit.statistics import Statistics
from kerf.rl_agents.baselines import same_share
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import Array

CHANNELS, SPARSITY, BITS = METHODS = ("channel-pruned", "weight-sparse", "mixed-quant")
_SPARSITIES = (0.0, *(1 - 0.7 * 0.87 ** np.arange(24)).round(4).tolist())
_CONFIRMATIONS = 4
_SLOWEST = 1.3


class Auto(SearchingLearner):
    def __init__(self, job: Job, cost: Cost) -> None:
        super().__init__(job, cost)
        settings = job.settings
        self._kernels = self.choose_kernels("auto can compress", self.not_float32)
        self.channels: ChannelPruned | None = None
        integers = settings.deploy == "litert" and settings.activation_bits == 8
        try:
            timed = integers and bool(settings.keep_latency)
            self.channels = ChannelPruned(job.planned_for(CHANNELS), cost, timed)
        except KerfError as error:
            if settings.keep_latency and settings.deploy == "serving":
                raise KerfError(
                    f"Only removing channels makes a SavedModel faster. {error}"
                ) from error
            self.skipped["Channels"] = "the model has none that can be removed"
        self._sparsities = _SPARSITIES if settings.deploy == "packed" else (0.0,)
        self._widths: tuple[int, ...] = WIDTHS[str(settings.deploy)]
        if settings.keep_latency and not settings.max_bytes:
            self._widths = (8,) if settings.deploy == "litert" else (FLOAT_BITS,)
        elif settings.keep_latency and self.channels:
            self._widths = self._widths_worth_their_time()
        # A few sets of kept inputs for each kernel, since a search stays near its best plan.
        self._solvers = lru_cache(3 * len(self._kernels))(self._make_solvers)

    def _widths_worth_their_time(self) -> tuple[int, ...]:
        """A file with a time to keep gets 4-bit kernels only where they are nearly as fast."""
        assert self.channels is not None
        joint = Joint(np.array([u.levels[0] for u in self.channels.units], int), *np.zeros((2, 1)))
        wide, narrow = (self._time_at((bits,))(joint) for bits in self._widths)
        return self._widths if self.job.devices.share(bool(narrow < _SLOWEST * wide)) else (8,)

    def _time_at(self, widths: tuple[int, ...]) -> Time:
        assert self.channels is not None
        return Time(self.job, self.channels.coupling, self.cost, self._kernels, widths)

    @cached_property
    def units(self) -> list[Unit]:
        """By method: the groups, each kernel's sparsity, and each kernel's bits."""
        found = [replace(u, name=f"{CHANNELS} {u.name}") for u in self._groups]
        for method, levels, kept in (
            (SPARSITY, self._sparsities, [1 - share for share in self._sparsities]),
            (BITS, self._widths, [bits / self._widths[0] for bits in self._widths]),
        ):
            found += [
                Unit(f"{method} {k.name}", method, [k.variable], levels, tuple(kept), k.stride)
                for k in self._kernels
                if len(levels) > 1 or (method == BITS and not self._groups)
            ]
        return found

    @property
    def _groups(self) -> list[Unit]:
        return list(self.channels.units) if self.channels else []

    @cached_property
    def _counts(self) -> Array:
        longest = max((len(unit.levels) for unit in self._groups), default=1)
        rows = [np.pad(u.levels, (0, longest - len(u.levels)), "edge") for u in self._groups]
        return np.array(rows, int).reshape(-1, longest)

    @cached_property
    def _places(self) -> dict[str, Array]:
        """Where each method's units are."""
        names = [unit.name.partition(" ")[0] for unit in self.units]
        return {method: np.flatnonzero(np.array(names) == method) for method in METHODS}

    def _joint(self, choices: Array | Choice) -> Joint:
        choices = np.asarray(choices)
        groups, *others = (choices[..., self._places[method]] for method in METHODS)
        none = np.zeros((*choices.shape[:-1], len(self._kernels)), int)
        counts = self._counts[np.arange(len(self._counts)), groups]
        return Joint(counts, *(part if part.shape[-1] else none for part in others))

    @cached_property
    def _bytes(self) -> Bytes:
        coupling = self.channels.coupling if self.channels else None
        return Bytes(self.job, coupling, self._kernels, self._sparsities, self._widths)

    @cached_property
    def _time(self) -> Time | None:
        timed = self.job.settings.keep_latency and self.channels
        return self._time_at(self._widths) if timed else None

    def _uncorrected_space(self) -> Space:
        """Budgets are shares of the gentlest plan's cost. Of two, the tighter counts."""
        settings = self.job.settings

        def used(choices: Array) -> Array:
            joint, shares = self._joint(choices), []
            if self._time and settings.keep_latency:
                shares.append(self._time(joint) / settings.keep_latency)
            if settings.max_bytes or not shares:
                shares.append(self._bytes(joint) / (settings.max_bytes or np.float64(1e15)))
            return np.max(shares, axis=0)

        gentlest = float(used(np.zeros(len(self.units), int)))
        space = Space(self.units, lambda choices: used(choices) / gentlest, min(1 / gentlest, 1.0))
        # A budget that is out of reach gets the nearest plan.
        return replace(space, budget=max(space.budget, float(space.cost(space.harshest))))

    @cached_property
    def space(self) -> Space:  # type: ignore[override]
        self._correct(same_share(RLHelper(self._uncorrected_space())))
        return self._uncorrected_space()

    def _correct(self, choice: Choice) -> bool:
        """Make the estimates exact for this plan. Returns whether it is within the budgets."""
        settings, joint = self.job.settings, self._joint(choice)
        size, share = self.job.checkpoint.remember(("trial", choice), partial(self._tried, choice))
        if size is not None:
            self._bytes.fixed += size - float(self._bytes(joint))
        if share is not None and self._time:
            self._time.factor *= share / float(self._time(joint))
        small = size is None or size <= (settings.max_bytes or size)
        return small and (share is None or share <= (settings.keep_latency or share))

    def _tried(self, choice: Choice) -> tuple[int | None, float | None]:
        """The bytes and the share of the time of a quick export."""
        settings, joint = self.job.settings, self._joint(choice)
        self.load(choice)
        net = self.scorer.net
        if self.channels:
            net = self.channels.coupling.cut(self.job.net, self.channels.keep(joint.counts), net)
        job = self.job.planned_for(BITS, net)
        bits = {k.path: self._widths[i] for k, i in zip(self._kernels, joint.bits, strict=True)}
        trial = UniformQuant(job, self.cost).roughly(bits)
        quantized, sized = trial.quantized(job), settings.max_bytes or not self._time
        return (
            self.cost.file_bytes(str(settings.deploy), trial.net, quantized) if sized else None,
            self.cost.measured_share(trial.net, quantized) if self._time else None,
        )

    def levels(self, choice: Choice) -> dict[str, float]:
        """Try the winner, and move it until an export is within the budgets and close to them."""
        actions, fitting = RLHelper(self.space).actions(choice), None
        for _ in range(_CONFIRMATIONS):
            fitting = choice if self._correct(choice) else fitting
            earlier, choice = choice, RLHelper(self._uncorrected_space()).plan(actions)
            if choice == earlier or (fitting and self._time):  # Timings never settle.
                break
        return self.space.levels(fitting or choice)

    def stages(self, levels: Mapping[str, float]) -> dict[str, dict[str, float]]:
        """By learner, its levels in a joint plan. One that would do nothing is left out."""
        found: dict[str, dict[str, float]] = {method: {} for method in METHODS}
        found[BITS] = {kernel.name: self._widths[0] for kernel in self._kernels}
        idle = {CHANNELS: True, SPARSITY: True, BITS: self._widths == (FLOAT_BITS,)}
        for unit in self.units:
            method, _, name = unit.name.partition(" ")
            found[method][name] = levels[unit.name]
            idle[method] &= levels[unit.name] == unit.levels[0]
        busy = {method: found[method] for method in METHODS if not idle[method]}
        return busy or {CHANNELS: found[CHANNELS]}

    @cached_property
    def statistics(self) -> dict[str, Statistics]:
        return self.channels.statistics if self.channels else super().statistics

    @cached_property
    def scorer(self) -> Scorer:
        return self.channels.scorer if self.channels else super().scorer

    def scoring_hooks(self) -> list[tuple[Any, Hook]]:
        return self.channels.scoring_hooks() if self.channels else []

    def load(self, choice: Choice) -> None:
        joint, removed = self._joint(choice), {}
        if self.channels:
            own = {kernel.path for kernel in self._kernels}
            removed = self.channels.load_kept(self.channels.keep(joint.counts), but=own)
        for kernel, sparsity, bits in zip(self._kernels, joint.sparsity, joint.bits, strict=True):
            levels = (tuple(removed.get(kernel.path, ())), int(sparsity), int(bits))
            self.scorer.load(kernel.path, levels, partial(self._compressed, kernel, *levels))

    def _make_solvers(self, kernel: Kernel, removed: tuple[int, ...]) -> Solver:
        original, statistics = self.scorer.originals[kernel.path], self.statistics[kernel.path]
        return Solver(original, statistics, np.array(removed, int))

    def _compressed(
        self, kernel: Kernel, removed: tuple[int, ...], sparsity: int, bits: int
    ) -> Array:
        return self._solvers(kernel, removed).solve(self._sparsities[sparsity], self._widths[bits])

    def errors(self, unit: int) -> Array:
        if self.channels and unit < len(self._groups):
            return self.channels.errors(unit)
        kernel = self._kernels[(unit - len(self._groups)) % len(self._kernels)]
        count, sparse = len(self.units[unit].levels), self.units[unit].kind == SPARSITY
        measured = np.unique(np.rint(np.linspace(0, count - 1, 7)).astype(int))
        errors = [
            self.statistics[kernel.path].error(
                self._compressed(kernel, (), *((i, 0) if sparse else (0, i))),
                self.scorer.originals[kernel.path],
            )
            for i in measured.tolist()
        ]
        roots = np.sqrt(np.maximum.accumulate(np.maximum(errors, 0)))
        return np.interp(np.arange(count), measured, roots) ** 2

    def rankings(self) -> Mapping[str, list[Array]]:
        """One method first, and the others only if it isn't enough: a single learner's plans."""
        found = {}
        for method in (method for method in METHODS if len(self._places[method])):
            found[f"{method} first"] = [
                # Large kernels go first, as under one threshold for the whole model.
                -np.log(unit.kept) - 0.3 * np.log(unit.parameters) + 1e3 * (i not in places)
                for places in [self._places[method]]
                for i, unit in enumerate(self.units)
            ]
        return found

    def apply(self, levels: Mapping[str, float]) -> Compressed:
        raise NotImplementedError("The chain of `stages` applies a joint plan.")
