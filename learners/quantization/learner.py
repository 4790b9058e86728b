"""Each kernel is a unit, whose level is its number of bits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from kerf.core.budgets import budget_report
from kerf.core.execution import decided_by_chief, resumable
from kerf.core.quantized import FLOAT_BITS
from kerf.core.report import LearnerFigures
from kerf.core.space import Space, Unit
from kerf.evaluation.fidelity import Fidelity
from kerf.evaluation.job import Job
from kerf.learners.base import Levels
from kerf.learners.kernel_learner import KernelLearner, Solver
from kerf.learners.quantization.activations import trained_ranges
from kerf.learners.quantization.budgets import bit_space, check_budgets, out_of_reach
from kerf.learners.quantization.codebooks import fit_codebook
from kerf.learners.quantization.dynamic import choose_outliers, integers_pay
from kerf.learners.quantization.grids import Sharing, fit_grid, nearest_grid
from kerf.learners.quantization.smoothing import smoothed
from kerf.learners.quantization.trimming import fit_into_bytes, shorten_floats
from kerf.learners.sizes import FileSize, SizedPlan
from kerf.nets.folding import fold_batch_norms
from kerf.nets.kernels import Kernel, find_kernels
from kerf.nets.language.rotation import rotated
from kerf.nets.net import Net
from kerf.recovery.compressed import Compressed
from kerf.recovery.constraint import Constraint, project
from kerf.recovery.levels import Codebook, Grid
from kerf.recovery.masks import mask_of
from kerf.refit.gptq import Rounded
from kerf.refit.importances import damage_by_kernel
from kerf.refit.refitter import Fit, Purpose
from kerf.refit.statistics import Statistics
from kerf.utils.allocator import give_back
from kerf.utils.arrays import Array

_ENTROPY_MARGIN = 0.1
"""A codebook's entropy may rise by this many bits a weight after a roll-out. A grid is trimmed."""
_RATE_FACTOR = 0.5
"""Each weight that changes level adds noise, so large steps cost more here than in pruning."""
_TRAINING_ROOM = 0.005
"""This share of --max_bytes is kept free for the entropy that fine-tuning adds."""
_ROLLOUT_WORK = 3e7
"""A roll-out can afford the final rounding for a kernel that takes fewer multiplications."""
_MANY_WEIGHTS = 20_000_000
"""A larger model shares out the work that this many would get."""
_ROUGH = 0.25
"""If rounding to nearest errs more than a file may, solving goes on down to this share of that."""
_PADDING = 16
"""Aligning a tensor may add this many bytes."""


class UniformQuant(KernelLearner):
    """Levels are evenly spaced: `uniform-quant` has one width, and `mixed-quant` searched ones."""

    @dataclass(frozen=True)
    class Options(KernelLearner.Options):
        activation_bits: int | None
        activation_scales: str | None
        granularity: str
        bucket_size: int
        finetune_steps: int

    level_name = "bits"
    smooths = True
    """A trial of a plan's size can do without scaling a language model's activations."""
    _codebooks = False
    _default_bits = 8

    def prepare(self) -> None:
        super().prepare()
        self._target = self.deployment.target
        check_budgets(self.budgets, self._target, self._codebooks)
        self._folded: list[str] = []
        self.weighs_outputs = self._codebooks or not all(self._sharing(k).run for k in self.kernels)
        asked = self.options.activation_scales
        free = asked == "by-model" or (not asked and self.job.net.from_hub and self._rounds)
        self.is_dynamic = asked == "dynamic" or (free and bool(self.job.profile.attention_flops))
        if self.budgets.max_bytes and not (
            self.budgets.levels_given or self._target.follows_values
        ):
            self._require_room(self.budgets.max_bytes)

    def _require_room(self, most: int) -> None:
        """Refuse at once a size that the weights alone seem to exceed, if a trial agrees."""
        bits = self._target.widths[-1]
        if sum(kernel.size for kernel in self.kernels) * bits / 8 > most:
            trial = self.round_to_nearest({kernel.path: bits for kernel in self.kernels})
            least = self.deployment.file_bytes(trial.net, trial.quantized(self.job))
            if least > most:
                raise out_of_reach(most, least + _PADDING * len(self.kernels), self._target)

    @property
    def _rounds(self) -> bool:
        return bool(self.options.activation_bits in (8, 16))

    @cached_property
    def units(self) -> Sequence[Unit]:
        """A size in bytes depends on the weights, so the space waits until a search asks for it."""
        kept = [bits / FLOAT_BITS for bits in self._target.widths]
        return [self.unit(k, self._target.widths, kept, FLOAT_BITS) for k in self.kernels]

    def make_space(self) -> Space:
        return bit_space(self.units, self.budgets, self._target, self._file_size)

    @cached_property
    def source(self) -> Job:
        job = self.job
        if job.net.graph is None or self._codebooks:
            return job
        paths = {k.path for k in self.kernels}
        net, self._folded = fold_batch_norms(job.net, paths)
        if self._target.generates:
            with self.execution.console.timed("calibrate"):
                # A trial's weights are rounded already, and their zeros are not a pruner's.
                dense = (k for k in self.kernels if not self.smooths or _is_dense(k))
                net = rotated(
                    smoothed(job, paths) if self.smooths else net, {k.path for k in dense}
                )
            give_back()
        # Folded, the original gives the same outputs in less time.
        teacher = net if job.teacher is job.net else job.teacher
        return job if net is job.net else replace(job, net=net, teacher=teacher)

    def fixed_levels(self) -> dict[str, float]:
        return {k.name: self.budgets.weight_bits or self._default_bits for k in self.kernels}

    def broken_rule(self, unit: Unit, level: float) -> str | None:
        rule = (
            f"the bits of {unit.name!r} are a whole number from 2 to 8, or {FLOAT_BITS} for float"
        )
        return None if level in (*range(2, 9), FLOAT_BITS) else rule

    def solver(self, kernel: Kernel, matrix: Array, statistics: Statistics) -> Solver:
        keep = kernel.to_matrix(self.nonzero[kernel.path]) if kernel.path in self.nonzero else None
        work = self.job.flops_in(0.2) * min(_MANY_WEIGHTS / sum(k.size for k in self.kernels), 1)

        def solve(level: float, purpose: Purpose) -> Fit:
            run = self._sharing(kernel, int(level)).run
            fit = fit_codebook if self._codebooks else partial(fit_grid, run=run)
            thorough = (
                purpose is not Purpose.ROLLOUT or matrix.size * matrix.shape[1] < _ROLLOUT_WORK
            )
            found = fit(matrix, statistics, int(level), work=work * thorough, keep=keep)
            # These are held for every kernel at once, and only training needs the floats.
            unrounded = found.unrounded if self.options.finetune_steps else None
            scales = found.scales[:, :: run or 1].copy()
            return Fit(found.matrix(), vars(found) | {"unrounded": unrounded, "scales": scales})

        return solve

    def _sharing(self, kernel: Kernel, bits: int = 8) -> Sharing:
        if size := self._target.group_size(kernel, bits):
            return Sharing.of(kernel.layout, "bucket", size)
        granularity = "tensor" if self._target.has_one_scale(kernel) else self.options.granularity
        return Sharing.of(kernel.layout, granularity, self.options.bucket_size)

    def _constraint(self, kernel: Kernel, rounded: Rounded, bits: int) -> Constraint:
        scales = kernel.from_matrix(np.broadcast_to(rounded.spread_scales(), kernel.layout.shape))
        sharing = self._sharing(kernel, bits)
        scales = sharing.compact(scales)
        return Grid(sharing.shape, sharing.shared, bits).holding(np.zeros_like(scales), scales)

    def rankings(self) -> Mapping[str, list[Array]]:
        """Aim at one scale for the whole model: halving a kernel's levels doubles its scale."""
        widths = np.array(self._target.widths)
        spreads = [self.scorer.originals[kernel.path].std() for kernel in self.kernels]
        return {
            "step": [spread / 2.0**widths for spread in spreads],
            # The same error from each kernel, the analogue of LAMP.
            "size": [1 / (kernel.size * 4.0**widths) for kernel in self.kernels],
        }

    def _file_size(self) -> FileSize:
        def integers(kernel: Kernel, _: float, bits: int) -> Array:
            return self.quick_fit(kernel, bits).details["integers"]

        target, kernels = self._target, self.kernels
        size = FileSize(target, kernels, widths=target.widths, integers=integers)
        margin = _ENTROPY_MARGIN * sum(kernel.size for kernel in kernels) / 8 * self._codebooks
        margin = margin if target.follows_values else _PADDING * len(kernels)
        size.correct(SizedPlan(bits=-1), self._least_bytes() + margin)
        return size

    @resumable("least bytes")
    def _least_bytes(self) -> int:
        bits, fits = self._target.widths[-1], {}
        for kernel in self.kernels:
            matrix, details = self.quick_fit(kernel, bits)
            self.scorer.assign(kernel.path, matrix)
            fits[kernel.path] = Rounded(**details)
        trial = self._compressed(self.scorer.net.copy(), fits, dict.fromkeys(fits, bits))
        return self.deployment.file_bytes(trial.net, trial.quantized(self.job))

    def apply(self, levels: Levels) -> Compressed:
        compressed = self._rounded(levels)
        if self.is_dynamic and not self._target.generates:  # Rotated inputs have no outliers.
            compressed = replace(compressed, dynamic=self._outliers(compressed))
            compressed.figures["activation_bits"] = 8 if compressed.dynamic else FLOAT_BITS
        return compressed

    def start_of_training(self, refitted: Compressed) -> Compressed:
        start = super().start_of_training(refitted)
        if refitted.most_bytes and self._target.entropy_coded:
            fit_into_bytes(self.source, start, self.deployment, _TRAINING_ROOM)
        if refitted.activations is None:
            return start
        return replace(start, activations=self._trained_ranges(refitted))

    def _rounded(self, levels: Levels) -> Compressed:
        levels = {name: int(bits) for name, bits in levels.items() if bits != FLOAT_BITS}
        bits = {k.path: int(levels[k.name]) for k in self.kernels if k.name in levels}
        net, fits = None, dict[str, Rounded]()
        if set(bits.values()) == {8} and not self._codebooks:
            net, fits = self._nearest(bits)
            rough = self._too_rough(net, list(bits))
            levels = {k.name: 8 for k in self.kernels if k.path in rough}
            for path in rough:
                net.weights[path].assign(self.source.net.weights[path].value)
        net, details = self.refit(levels, net)
        return self._compressed(net, fits | {p: Rounded(**x) for p, x in details.items()}, bits)

    @decided_by_chief
    def _too_rough(self, net: Net, paths: list[str]) -> list[str]:
        """Return the fewest of these kernels that cause the error beyond what may be left."""
        with self.execution.console.timed("calibrate"):
            fidelity = Fidelity(self.source, demanded=False)
            if (excess := fidelity.excess(net.predict, self.source.net.predict)) <= 1:
                return []
            damages = damage_by_kernel(self.source, net, paths)
        ranked = sorted(paths, key=damages.__getitem__)
        left = np.cumsum([damages[path] for path in ranked])
        return ranked[int(np.searchsorted(left, left[-1] * _ROUGH / excess)) :]

    @decided_by_chief
    def _trained_ranges(self, compressed: Compressed) -> dict[str, tuple[float, float]]:
        with self.execution.console.timed("calibrate"):
            return trained_ranges(self.source, compressed)

    @decided_by_chief
    def _outliers(self, compressed: Compressed) -> dict[str, list[int]] | None:
        kernels = [
            k for k in find_kernels(compressed.net)[0] if k.path in (compressed.dynamic or ())
        ]
        forced = self.options.activation_scales == "dynamic"
        if not kernels or not (forced or integers_pay(self.source, kernels, self.deployment)):
            return None
        with self.execution.console.timed("calibrate"):
            return choose_outliers(self.source, compressed.net, kernels) or None

    def round_to_nearest(self, bits: Mapping[str, int]) -> Compressed:
        """Round these kernels, by path, with no calibration: for a trial of size and speed."""
        return self._compressed(*self._nearest(bits), bits)

    def _nearest(self, bits: Mapping[str, int]) -> tuple[Net, dict[str, Rounded]]:
        net, fits = self.source.net.copy(), {}
        for kernel in self.source.kernels:
            if bits.get(kernel.path, FLOAT_BITS) != FLOAT_BITS:
                run = self._sharing(kernel, bits[kernel.path]).run
                found = nearest_grid(kernel.matrix(), bits[kernel.path], run)
                net.weights[kernel.path].assign(kernel.from_matrix(found.matrix()))
                fits[kernel.path] = found
        return net, fits

    def _compressed(
        self, net: Net, fits: Mapping[str, Rounded], bits: Mapping[str, int]
    ) -> Compressed:
        kernels, masks = [k for k in self.kernels if k.path in fits], dict(self.nonzero)
        constraints = {k.path: [self._constraint(k, fits[k.path], bits[k.path])] for k in kernels}
        trims = self.deployment.requested and self._target.follows_values
        if (most_bytes := self.budgets.max_bytes if trims else None) and not self._codebooks:
            masks = {k.path: np.ones(k.variable.shape, bool) for k in kernels} | masks
        for path, keep in masks.items():
            constraints.setdefault(path, []).append(mask_of(keep))
        ruled = (k.path for k in kernels if k.variable.constraint)
        project(net.weights, {path: constraints[path] for path in (*masks, *ruled)})
        activations: dict[str, tuple[float, float]] | None = None
        dynamic, wide = None, self.options.activation_bits == 16
        if self.is_dynamic:
            dense = (k for k in kernels if k.source and k.kind in ("dense", "embedding"))
            dynamic = {k.path: list[int]() for k in dense if k.layout.shape[0] == 1}
        elif self._rounds and fits:
            activations = {}
        starts = ((k, fits[k.path]) for k in kernels if fits[k.path].unrounded is not None)
        unrounded = {k.path: k.from_matrix(_within_cells(found)) for k, found in starts}
        average = sum(k.size * bits[k.path] for k in kernels) / max(sum(k.size for k in kernels), 1)
        asked = self.budgets.average_bits
        figures: LearnerFigures = {
            "average_bits": average,
            "budgets": {"average_bits": budget_report(asked, average)} if asked else {},
            "activation_bits": self.options.activation_bits,
            "folded": self._folded,
        }
        compressed = Compressed(
            net,
            constraints,
            figures,
            unrounded,
            activations,
            _RATE_FACTOR,
            most_bytes=most_bytes,
            dynamic=dynamic,
            activation_bits=16 if wide else 8,
            integers_demanded=self.options.activation_scales != "by-model",
        )
        shorten_floats(compressed, self.deployment)
        return compressed


def _is_dense(kernel: Kernel) -> bool:
    """A rotation would fill a pruned kernel's zeros, or break its constraint."""
    nonzero = int(np.count_nonzero(kernel.variable))
    return not kernel.variable.constraint and nonzero > 0.99 * kernel.size


def _within_cells(found: Rounded) -> Array:
    """From the middle of its cell, a weight would need many steps to reach another level."""
    gap = 1.0 if found.table is None else np.diff(found.table).min(initial=255.0)
    reach, rounded = 0.49 * gap * found.spread_scales(), found.matrix()
    return rounded + np.clip(found.unrounded - rounded, -reach, reach)


class NonUniformQuant(UniformQuant):
    """Each layer has a codebook. BatchNorm stays, since folding it would scale each channel."""

    _codebooks = True
    _default_bits = 4

    def _constraint(self, kernel: Kernel, rounded: Rounded, bits: int) -> Constraint:
        assert rounded.table is not None
        rule, has_zero = kernel.variable.constraint, kernel.path in self.nonzero
        found = Codebook(len(rounded.table), float(rounded.scales.item()), has_zero, bool(rule))
        weight = kernel.from_matrix(rounded.matrix())
        found.holding(rounded.table).keep_within(rule(weight) if rule else weight)
        return found
