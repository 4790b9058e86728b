"""The joint search has a unit for each group of channels, and up to two for each kernel."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from kerf.core.budgets import Budgets, require_room
from kerf.core.errors import KerfError
from kerf.core.execution import decided_by_chief, resumable
from kerf.core.patterns import parse_pattern
from kerf.core.quantized import FLOAT_BITS
from kerf.core.space import Choice, Space, Unit
from kerf.evaluation.job import Job
from kerf.learners.base import BaseLearner, Levels, Planner, error_curve
from kerf.learners.channel_pruned.learner import ChannelPruned
from kerf.learners.channel_pruned.ram import Ram
from kerf.learners.joint import blocks
from kerf.learners.joint.costs import JointCosts
from kerf.learners.joint.ranks import Ranks, factorable
from kerf.learners.joint.solver import JointSolver
from kerf.learners.joint.times import Time
from kerf.learners.low_rank import LowRank
from kerf.learners.quantization.grids import nearest_grid
from kerf.learners.quantization.learner import UniformQuant
from kerf.learners.ruled import Narrowed
from kerf.learners.scorer import Scorer
from kerf.learners.sizes import FileSize, SizedPlan
from kerf.nets.kernels import Kernel
from kerf.nets.tree import Hook
from kerf.refit.calibration import Calibration, is_large
from kerf.rl_agents.baselines import same_share
from kerf.rl_agents.rl_helper import RLHelper
from kerf.targets.registry import ANY_WIDTH
from kerf.utils.arrays import Array, padded

METHODS = ("channel-pruned", "low-rank", "weight-sparse", "mixed-quant")
CHANNELS, RANK, SPARSITY, BITS = METHODS
_SPARSITIES = (0.0, *(1 - 0.7 * 0.87 ** np.arange(24)).round(4).tolist())
"""Below 30% zeros save next to no bytes. From there the density falls geometrically to 3%."""
_CONFIRMATIONS = 4
"""Each is a trial export, after which the estimate is exact for that plan.

A microcontroller's figures move in steps, so such a run gets as many again to find a fit.
"""
_SURELY_WITHIN = 0.7
"""If the harshest plan is estimated below this share of --max_bytes, it needs no trial."""
_GPTQ_NOISE = 0.7
"""GPTQ about halves the squared error of a layer's output."""
_SLOWEST = 1.3
"""Under a time budget, narrow weights are offered only if they take less than this much longer."""


class JointPlanner(Planner):
    """This only plans. The plan that wins runs as a chain of the other learners."""

    @dataclass(frozen=True)
    class Options(ChannelPruned.Options, UniformQuant.Options):
        pass

    loosest_budget = 1.0  # Its gentlest plan already has 8 bits.

    def prepare(self) -> None:
        target, timed = self.deployment.target, bool(self.budgets.keep_latency)
        self._kernels = self.choose_kernels()
        self._integer = target.integer_kernels and self.options.activation_bits in (8, 16)
        # Fewer bytes save no RAM, and save time only where weights are fetched in coded form.
        self._fetches = timed and target.entropy_coded
        self._for_size = bool(self.budgets.max_bytes) or not (timed or self.budgets.max_ram)
        self._for_size |= self._fetches
        self.channels: ChannelPruned | None = None
        try:
            self.channels = ChannelPruned(CHANNELS, *self._arguments(self.job))
            self.channels.for_integer_kernels = self._integer and timed
            self.channels.for_ram = bool(self.budgets.max_ram) and not timed
        except KerfError as error:
            if timed and not target.integer_kernels:
                lead = f"Only removing channels makes the {target.name} file faster."
                raise KerfError(f"{lead} {error}") from error
            self.skipped["Channels"] = "the model has none that can be removed"
        self._choose_sparsities(timed)
        self._ranks: Ranks | None = None
        rows = factorable(self._kernels, self.channels.coupling if self.channels else None)
        if rows and self._for_size:
            with suppress(KerfError):  # No table is wide enough to gain from two factors.
                learner = LowRank(RANK, *self._arguments(self.job))
                ranks = Ranks(learner, self._kernels, rows)
                self._ranks = ranks if ranks.units else None
        self._widths = target.widths
        if not self._for_size:
            self._widths = (8,) if target.integer_kernels else (FLOAT_BITS,)
        elif timed and self.channels and not self._fetches and not self._narrow_is_fast():
            self._widths = (8,)
        self._is_large, self._noises = is_large(self.job), dict[tuple[str, int], Array]()
        # A few sets of kept inputs for each kernel, since a search stays near its best plan.
        self._solvers = lru_cache(3 * len(self._kernels))(self._make_solver)

    def _choose_sparsities(self, timed: bool) -> None:
        """Zeros lie in blocks if that saves time, and else anywhere if that saves bytes."""
        target = self.deployment.target
        for_bytes = target.follows_values and self._for_size
        self._sparsities = _SPARSITIES if for_bytes else (0.0,)
        self._pattern = "unstructured"
        self._blocks: blocks.BlockSpeeds | None = None
        rows = range(len(self._kernels) if for_bytes else 0)
        # For each kernel that may be pruned, these are its places in `_sparsities`.
        self._offered = {row: list(range(len(_SPARSITIES))) for row in rows}
        if timed and self._integer and self.channels and target.fast_blocks:
            found = blocks.BlockSpeeds(np.array(self._block_times()))
            if found.rows:
                self._blocks, self._pattern = found, target.fast_blocks.pattern
                self._sparsities = blocks.SPARSITIES
                self._offered = {row: found.levels(row) for row in found.rows}

    @decided_by_chief
    def _block_times(self) -> list[list[float]]:
        return blocks.time_blocks(self.job, self._kernels, self.deployment).tolist()

    def stage_options(self) -> dict[str, Any]:
        return {"sparsity_pattern": self._pattern}

    def _arguments(self, job: Job) -> tuple[Any, ...]:
        return job, self.handed_on(), self.options, self.deployment, self.execution

    def handed_on(self) -> Budgets:
        """Of the budgets, the learners get only that which trimming can keep."""
        trims = self.deployment.target.follows_values
        return Budgets(max_bytes=self.budgets.max_bytes if trims else None, levels_given=True)

    def first_learner(self, name: str) -> BaseLearner | None:
        return self.channels if name == CHANNELS else None

    @decided_by_chief
    def _narrow_is_fast(self) -> bool:
        joint = SizedPlan(self._counts[:, 0], *np.zeros((2, len(self._kernels)), int))
        wide, narrow = (self._time_at((self._widths[i],))(joint) for i in (0, -1))
        return bool(narrow < _SLOWEST * wide)

    def _time_at(self, widths: tuple[int, ...], fetched: FileSize | None = None) -> Time:
        assert self.channels is not None
        args = (self.job, self.channels.coupling, self.deployment, self._kernels)
        return Time(*args, widths, self._integer, self._blocks, fetched)

    @cached_property
    def units(self) -> list[Unit]:
        """Return the groups, each kernel's sparsity, each kernel's bits, and the tables' ranks."""
        found = [replace(u, name=f"{CHANNELS} {u.name}") for u in self._groups]
        for row, places in self._offered.items():
            levels = tuple(self._sparsities[place] for place in places)
            found.append(self._unit(SPARSITY, row, levels, [1 - share for share in levels]))
        if len(self._widths) > 1 or not self._groups:
            kept = [bits / self._widths[0] for bits in self._widths]
            found += [self._unit(BITS, i, self._widths, kept) for i in range(len(self._kernels))]
        ranks = self._ranks.units if self._ranks else []
        return found + [replace(unit, name=f"{RANK} {unit.name}", kind=RANK) for unit in ranks]

    def _unit(self, method: str, row: int, levels: tuple[float, ...], kept: list[float]) -> Unit:
        k, level_name = self._kernels[row], "sparsity" if method == SPARSITY else "bits"
        name = f"{method} {k.name}"
        return Unit(
            name, method, [k.variable], levels, tuple(kept), k.stride, level_name=level_name
        )

    @cached_property
    def _rows(self) -> list[int]:
        """Return the kernel of each unit after the groups."""
        return [*self._offered, *range(len(self._kernels))]

    @property
    def _groups(self) -> list[Unit]:
        return list(self.channels.units) if self.channels else []

    @cached_property
    def _counts(self) -> Array:
        return padded([unit.levels for unit in self._groups]).astype(int)

    @cached_property
    def _places(self) -> dict[str, Array]:
        """Return where each method's units are."""
        names = [unit.name.partition(" ")[0] for unit in self.units]
        return {method: np.flatnonzero(np.array(names) == method) for method in METHODS}

    def _joint(self, choices: Array | Choice) -> SizedPlan:
        choices = np.asarray(choices)
        groups, ranks, pruned, bits = (choices[..., self._places[method]] for method in METHODS)
        sparsity, none = np.zeros((2, *choices.shape[:-1], len(self._kernels)), int)
        sparsity[..., list(self._offered)] = self._ladders[np.arange(len(self._offered)), pruned]
        counts = self._counts[np.arange(len(self._counts)), groups]
        factors = self._ranks.of_kernels(ranks) if self._ranks else (none, 1.0)
        return SizedPlan(counts, sparsity, bits if bits.shape[-1] else none, *factors)

    @cached_property
    def _ladders(self) -> Array:
        return padded(list(self._offered.values())).astype(int)

    @cached_property
    def _costs(self) -> JointCosts:
        target, budgets, time, ram = self.deployment.target, self.budgets, None, None
        coupling = self.channels.coupling if self.channels else None
        weights = FileSize(target, self._kernels, coupling, self._sparsities, self._widths)
        for row in self._blocks.rows if self._blocks else ():
            assert target.fast_blocks is not None  # Its kernel has 8 bits, whatever the grid.
            each = target.fast_blocks.size(
                self._kernels[row].size, 1 - np.array(self._sparsities[1:])
            )
            weights.table[row, 1:] = np.minimum(weights.table[row, 1:], each[:, None])
        if coupling and budgets.keep_latency:
            time = self._time_at(self._widths, weights if self._fetches else None)
        if coupling and budgets.max_ram:
            ram = Ram(self.job, coupling, target, unpacks=self._widths[-1] < 8)
        places = [*map(self.job.kernels.index, self._kernels)]
        return JointCosts(budgets, weights, time, ram, self._widths, places)

    def _uncorrected_space(self) -> Space:
        """Budgets are shares of the gentlest plan's cost."""

        def used(choices: Array) -> Array:
            return self._costs.used(self._joint(choices))

        gentlest = float(used(np.zeros(len(self.units), int)))
        space = Space(self.units, lambda choices: used(choices) / gentlest, min(1 / gentlest, 1.0))
        # A time that is out of reach gets the nearest plan.
        return replace(space, budget=max(space.budget, float(space.cost(space.harshest))))

    def make_space(self) -> Space:
        space = self._uncorrected_space()
        self._correct(same_share(RLHelper(space)))
        self._require_reachable(tuple(space.harshest.tolist()))
        return self._uncorrected_space()

    def _require_reachable(self, harshest: Choice) -> None:
        most, target = self.budgets.max_bytes, self.deployment.target
        joint, ram, most_ram = self._joint(harshest), self._costs.ram, self.budgets.max_ram
        if most_ram and (not ram or ram(joint.counts) > _SURELY_WITHIN * most_ram):
            when = "with every layer at its smallest"
            require_room("max_ram", most_ram, self._tried(harshest)[2], when)
        if not most or self._costs.weights(joint) < _SURELY_WITHIN * most:
            return
        if (least := self._tried(harshest)[0] or 0) > most:
            other = "" if target.name == ANY_WIDTH else f", or --deploy {ANY_WIDTH}"
            raise KerfError(
                f"--max_bytes {most:,} is out of reach: with every layer at its smallest, the "
                f"{target.name} file needs about {least:,}, and a useful model needs more. Give "
                f"more{other}."
            )

    def _correct(self, choice: Choice) -> bool:
        """Make the estimates exact for this plan, and say whether it is within the budgets."""
        return self._costs.correct(self._joint(choice), *self._tried(choice))

    @resumable("trial")
    def _tried(self, choice: Choice) -> tuple[int | None, float | None, int]:
        """Return the bytes, the share of the time and the RAM of a quick export."""
        joint, net = self._joint(choice), self.scorer.net
        self.load(choice)
        if self.channels:
            net = self.channels.narrowed(joint.counts, net)
        if self._ranks and joint.ranks is not None:
            net = self._ranks.factored(net, joint.ranks)
        job = self.job.with_net(net)
        named = self.stages(self._levels(choice)).get(BITS, {})
        bits = {k.path: int(named[k.name]) for k in job.kernels if k.name in named}
        (rounder := UniformQuant(BITS, *self._arguments(job))).smooths = False
        trial = rounder.round_to_nearest(bits)
        quantized, sized = trial.quantized(job), self.budgets.max_bytes or not self._costs.time
        file = (
            self.deployment.trial(trial.net, quantized) if sized or self.budgets.max_ram else None
        )
        share = self.deployment.measured_share(trial.net, quantized) if self._costs.time else None
        return file.bytes if file else None, share, file.ram if file else 0

    def _levels(self, choice: Choice) -> Levels:
        return {unit.name: unit.levels[i] for unit, i in zip(self.units, choice, strict=True)}

    def final_levels(self, choice: Choice) -> dict[str, float]:
        """Try the winner, and move it until an export is within the budgets and close to them."""
        narrowed, fitting = Narrowed(self.space, self.bounds), None
        actions = RLHelper(narrowed.space).actions(narrowed.inner(choice))
        noisy = self._costs.time and not self.deployment.target.simulated
        for tried in range(1, 2 * _CONFIRMATIONS + 1):
            fitting = choice if self._correct(choice) else fitting
            narrowed = Narrowed(self._uncorrected_space(), self.bounds)
            earlier, choice = choice, narrowed.outer(RLHelper(narrowed.space).plan(actions))
            if choice == earlier or (fitting and noisy):  # Timings never settle.
                break
            if tried >= _CONFIRMATIONS and (fitting or not self.deployment.target.arena):
                break
        return self.space.levels(fitting or choice)

    def stages(self, levels: Levels) -> dict[str, Levels]:
        """A learner that would do nothing is left out."""
        found: dict[str, dict[str, float]] = {method: {} for method in METHODS}
        found[BITS] = {kernel.name: self._widths[0] for kernel in self._kernels}
        idle = dict.fromkeys(METHODS, True) | {BITS: self._widths == (FLOAT_BITS,)}
        for unit in self.units:
            method, _, name = unit.name.partition(" ")
            found[method][name] = levels[unit.name]
            idle[method] &= levels[unit.name] == unit.levels[0]
        joint = self._joint(tuple(unit.levels.index(levels[unit.name]) for unit in self.units))
        pairs = zip(self._kernels, self._costs.weights.are_left(joint.counts), strict=True)
        gone = {kernel.name for kernel, is_left in pairs if not is_left}
        for method, gentlest in ((SPARSITY, 0.0), (BITS, self._widths[0])):
            found[method] = {name: x for name, x in found[method].items() if name not in gone}
            if self._ranks and joint.ranks is not None:
                found[method] = self._ranks.renamed(found[method], joint.ranks, gentlest)
        busy: dict[str, Levels] = {method: found[method] for method in METHODS if not idle[method]}
        return busy or {CHANNELS: found[CHANNELS]}

    @cached_property
    def calibration(self) -> Calibration:
        return self.channels.calibration if self.channels else super().calibration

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
        assert joint.ranks is not None
        for row, kernel in enumerate(self._kernels):
            sparsity, bits, rank = (int(x[row]) for x in (joint.sparsity, joint.bits, joint.ranks))
            levels = (tuple(removed.get(kernel.path, ())), sparsity, bits, rank)
            self.scorer.load(kernel.path, levels, partial(self._compressed, kernel, *levels))

    def _make_solver(self, kernel: Kernel, removed: tuple[int, ...], rank: int) -> JointSolver:
        original, statistics = self.scorer.originals[kernel.path], self.calibration[kernel.path]
        original = self._ranks.matrix(kernel, rank) if self._ranks and rank else original
        if self._is_large and self._offered and not removed:
            statistics = statistics.only_diagonal()
        pattern = parse_pattern(self._pattern)
        one_scale = self.deployment.target.has_one_scale(kernel)
        return JointSolver(original, statistics, np.array(removed, int), pattern, one_scale)

    def _compressed(
        self, kernel: Kernel, removed: tuple[int, ...], sparsity: int, bits: int, rank: int = 0
    ) -> Array:
        width, solvers = self._widths[bits], self._make_solver if self._is_large else self._solvers
        noise = self._noise(kernel, width) if self._is_large and width < 8 else None
        return solvers(kernel, removed, rank).solve(self._sparsities[sparsity], width, noise)

    def _noise(self, kernel: Kernel, bits: int) -> Array:
        """Return what rounding to nearest adds to the whole matrix, less what GPTQ wins back."""
        if (kernel.path, bits) not in self._noises:
            matrix = self.scorer.originals[kernel.path]
            share = 1 if kernel.source is None else _GPTQ_NOISE
            noise = share * (nearest_grid(matrix, bits).matrix() - matrix)
            self._noises[kernel.path, bits] = noise.astype(np.float16)
        return self._noises[kernel.path, bits]

    def changed_kernels(self, unit: int) -> list[str]:
        if self.channels and unit < len(self._groups):
            return self.channels.changed_kernels(unit)
        return super().changed_kernels(unit)

    def errors(self, unit: int) -> Array:
        if self.channels and unit < len(self._groups):
            return self.channels.errors(unit)
        if self._ranks and self.units[unit].kind == RANK:
            return self._ranks.errors(unit - int(self._places[RANK][0]))
        kernel = self._kernels[row := self._rows[unit - len(self._groups)]]
        original, statistics = self.scorer.originals[kernel.path], self.calibration[kernel.path]

        def error(index: int) -> float:
            sparse = self.units[unit].kind == SPARSITY
            levels = (self._offered[row][index], 0) if sparse else (0, index)
            return statistics.error(self._compressed(kernel, (), *levels), original)

        return error_curve(error, len(self.units[unit].levels), np.linspace(0, 1, 7))

    def rankings(self) -> Mapping[str, list[Array]]:
        """Take one method first, and others only if it falls short, as a single learner does."""
        found = {}
        for method in (method for method in METHODS if len(self._places[method])):
            found[f"{method} first"] = [
                # Large kernels go first, as under one threshold for the whole model.
                -np.log(unit.kept) - 0.3 * np.log(unit.parameters) + 1e3 * (i not in places)
                for places in [self._places[method]]
                for i, unit in enumerate(self.units)
            ]
        return found
