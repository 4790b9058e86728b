"""The learners: one unit for each kernel, whose level is its number of bits."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from kerf.core.constraint import Constraint, Mask
from kerf.core.errors import KerfError
from kerf.core.quantized import FLOAT_BITS, entropy_bits
from kerf.core.space import Choice, Space, Unit
from kerf.core.workload import Cost
from kerf.evaluation.subject import Job
from kerf.learners.base import Compressed, SearchingLearner
from kerf.learners.quantization import budgets
from kerf.learners.quantization.activations import activation_ranges
from kerf.learners.quantization.codebooks import fit_codebook
from kerf.learners.quantization.constraints import Codebook, Grid
from kerf.learners.quantization.grids import Sharing, fit_grid, nearest_grid
from kerf.learners.quantization.trimming import shorten_floats, trim
from kerf.learners.scorer import closest
from kerf.nets.folding import fold_batch_norms
from kerf.nets.kernels import Kernel
from kerf.nets.net import Net
from kerf.recovery.trainer import project
from kerf.refit.gptq import GPTQ, Rounded
from kerf.refit.statistics import Statistics
from kerf.refit.walker import refit_in_order
from kerf.utils.arrays import Array

_ENTROPY_MARGIN = 0.1
"""Bits a weight by which a roll-out's entropy may yet rise. A grid is trimmed instead."""
_RATE_FACTOR = 0.5
"""Each weight that changes level adds noise, so large steps cost more here than in pruning."""
_TRAINING_ROOM = 0.005
"""The share of --max_bytes that is kept free for what fine-tuning adds to model.kerf."""
_ROLLOUT_WORK = 3e7
_PADDING = 16
"""The bytes that aligning a tensor may add."""


class UniformQuant(SearchingLearner):
    """Evenly spaced levels: `uniform-quant` at one width, `mixed-quant` at searched ones."""

    level_title = "bits"
    _codebooks = False
    _default_bits = 8

    def __init__(self, job: Job, cost: Cost) -> None:
        super().__init__(job, cost)
        purpose = f"{job.settings.learner} can quantize"
        self._kernels = self.choose_kernels(purpose, self.not_float32)
        weights = sum(kernel.size for kernel in self._kernels)
        self._budgets = budgets.Budgets(job.settings, self._codebooks, weights, job.levels_given)
        self._feedbacks: dict[str, GPTQ] = {}
        self._folded: list[str] = []
        self._for_packed_size = job.settings.deploy == "packed"
        self._trim_to = job.settings.max_bytes if self._for_packed_size else None

    @cached_property
    def units(self) -> list[Unit]:
        widths = self._budgets.widths
        kept = tuple(bits / FLOAT_BITS for bits in widths)
        return [
            Unit(k.name, k.kind, [k.variable], widths, kept, k.stride, FLOAT_BITS)
            for k in self._kernels
        ]

    @cached_property
    def space(self) -> Space:  # type: ignore[override]
        """A size in bytes depends on the weights, so this waits until a search asks for it."""
        return self._budgets.space(
            self.units, partial(self.job.checkpoint.remember, "prices", self._prices)
        )

    @cached_property
    def source(self) -> Job:
        if self.job.net.graph is None or self._codebooks:
            return self.job
        net, self._folded = fold_batch_norms(self.job.net, {k.path for k in self._kernels})
        return dataclasses.replace(self.job, net=net)

    def fixed_levels(self) -> dict[str, float]:
        bits = self.job.settings.weight_bits or self._default_bits
        return {kernel.name: bits for kernel in self._kernels}

    def check(self, levels: Mapping[str, float]) -> None:
        super().check(levels)
        for name, level in levels.items():
            if level not in (*range(2, 9), FLOAT_BITS):
                raise KerfError(
                    f"In the plan, the bits of {name!r} are a whole number from 2 to 8, or "
                    f"{FLOAT_BITS} for float; got {level}."
                )

    def _sharing(self, kernel: Kernel) -> Sharing:
        settings = self.job.settings
        return Sharing.of(kernel.layout, settings.granularity, settings.bucket_size)

    def _fit(
        self, kernel: Kernel, matrix: Array, statistics: Statistics, bits: int, thorough: bool
    ) -> Rounded:
        feedback, run = self._feedback(kernel, statistics), self._sharing(kernel).run
        return fit_grid(matrix, statistics, feedback, bits, run, thorough, self._keep(kernel))

    def _keep(self, kernel: Kernel) -> Array | None:
        return kernel.to_matrix(self.nonzero[kernel.path]) if kernel.path in self.nonzero else None

    def _constraint(self, kernel: Kernel, rounded: Rounded, bits: int) -> Constraint:
        steps = kernel.from_matrix(np.broadcast_to(rounded.steps, kernel.layout.shape))
        sharing = self._sharing(kernel)
        return Grid(sharing.shape, sharing.compact(steps), bits)

    def _feedback(self, kernel: Kernel, statistics: Statistics) -> GPTQ:
        if statistics is not self.statistics[kernel.path]:
            return GPTQ(statistics)
        if kernel.path not in self._feedbacks:
            self._feedbacks[kernel.path] = GPTQ(statistics)
        return self._feedbacks[kernel.path]

    def _alone(self, kernel: Kernel, bits: int, thorough: bool = False) -> Rounded:
        matrix, statistics = self.scorer.originals[kernel.path], self.statistics[kernel.path]
        # A roll-out judges best by the rounding that will be applied, where it can afford that.
        thorough = thorough or matrix.size * matrix.shape[1] < _ROLLOUT_WORK
        return self._fit(kernel, matrix, statistics, bits, thorough)

    def _final(self, kernel: Kernel, bits: int) -> Rounded:
        def fit() -> dict[str, Any]:
            return vars(self._alone(kernel, bits, thorough=True))

        return Rounded(**self.job.checkpoint.remember(("round", kernel.path, bits), fit))

    def _quick(self, kernel: Kernel, bits: int) -> Array:
        return self.scorer.cache.get(
            (kernel.path, "rounded", bits), lambda: self._alone(kernel, bits).matrix()
        )

    def load(self, choice: Choice) -> None:
        for kernel, level in zip(self._kernels, choice, strict=True):
            bits = self._budgets.widths[level]
            self.scorer.load(kernel.path, bits, partial(self._quick, kernel, bits))

    def errors(self, unit: int) -> Array:
        kernel = self._kernels[unit]
        statistics, original = self.statistics[kernel.path], self.scorer.originals[kernel.path]
        widths = self._budgets.widths
        return np.array([statistics.error(self._quick(kernel, b), original) for b in widths])

    def rankings(self) -> Mapping[str, list[Array]]:
        """One step size for the whole model: halving a kernel's levels doubles its step."""
        widths = np.array(self._budgets.widths)
        spreads = [self.scorer.originals[kernel.path].std() for kernel in self._kernels]
        return {
            "global step": [spread / 2.0**widths for spread in spreads],
            # The same error from each kernel, the analogue of LAMP.
            "global size": [1 / (kernel.size * 4.0**widths) for kernel in self._kernels],
        }

    def _prices(self) -> tuple[list[Array], int]:
        """Each kernel's bytes at each width, and the rest of the file, from a trial export."""
        file, widths = self._budgets.file, self._budgets.widths
        fits = {kernel.path: self._alone(kernel, widths[-1]) for kernel in self._kernels}
        trial = self._compressed(self._loaded(fits), fits, dict.fromkeys(fits, widths[-1]))
        costs, fixed = [], self.cost.file_bytes(file, trial.net, trial.quantized(self.job))
        for kernel in self._kernels:
            if file == "packed":
                bits = [entropy_bits(self._alone(kernel, b).integers) for b in widths]
                sizes = np.maximum.accumulate(np.array(bits)[::-1])[::-1] / 8
                # The coder's table has a byte for each level.
                sizes += 2.0 ** np.array(widths)
                margin = _ENTROPY_MARGIN * kernel.size / 8 if self._codebooks else 0
            else:
                narrow = file == "serving" or kernel.kind != "transposed"
                sizes = np.array([kernel.size * (b if narrow else 8) / 8 for b in widths])
                margin = _PADDING
            fixed -= int(sizes[-1])
            costs.append(sizes + margin)
        return costs, fixed

    def apply(self, levels: Mapping[str, float]) -> Compressed:
        """The better of rounding each kernel alone and rounding them in order."""
        chosen = [k for k in self._kernels if levels.get(k.name, FLOAT_BITS) != FLOAT_BITS]
        bits = {kernel.path: int(levels[kernel.name]) for kernel in chosen}
        tracked = self.job.console.track(chosen, "round")
        fits = {kernel.path: self._final(kernel, bits[kernel.path]) for kernel in tracked}
        net = self._loaded(fits)
        if net.graph is not None and fits:

            def compress(
                kernel: Kernel, matrix: Array, statistics: Statistics
            ) -> tuple[Array, Any]:
                found = self._fit(kernel, matrix, statistics, bits[kernel.path], thorough=True)
                return found.matrix(), vars(found)

            in_order = net.copy()
            each = dict.fromkeys(bits, compress)
            later = refit_in_order(self.source, in_order, self.statistics, each)
            if closest(self.source, [net, in_order]) is in_order:
                net, fits = in_order, fits | {path: Rounded(**f) for path, f in later.items()}
        compressed = self._compressed(net, fits, bits)
        if not self._for_packed_size:
            return compressed
        self._fit_into_bytes(compressed, _TRAINING_ROOM if self.job.finetune_steps else 0.0)
        return dataclasses.replace(compressed, finish=partial(self._fit_into_bytes, compressed, 0))

    def aim_at(self, budget: float) -> None:
        super().aim_at(budget)
        self._trim_to = None

    def _fit_into_bytes(self, compressed: Compressed, room: float) -> None:
        def measure() -> int:
            return self.cost.file_bytes("packed", compressed.net, compressed.quantized(self.job))

        shorten_floats(compressed)
        if limit := self._trim_to:
            gone = trim(compressed, self.statistics, measure, (1 - room) * limit)
            compressed.figures["trimmed"] = compressed.figures.get("trimmed", 0) + gone

    def roughly(self, bits: Mapping[str, int]) -> Compressed:
        """Plain rounding, by kernel path, with no calibration: for a trial of size and speed."""
        net, fits = self.source.net.copy(), {}
        for kernel in self.source.kernels:
            if bits.get(kernel.path, FLOAT_BITS) != FLOAT_BITS:
                found = nearest_grid(kernel.matrix(), bits[kernel.path], self._sharing(kernel).run)
                net.weights[kernel.path].assign(kernel.from_matrix(found.matrix()))
                fits[kernel.path] = found
        return self._compressed(net, fits, bits)

    def _loaded(self, fits: Mapping[str, Rounded]) -> Net:
        """A copy of the model with these kernels, and biases that keep each output's mean."""
        for kernel in self._kernels:
            found = fits.get(kernel.path)
            matrix = found.matrix() if found else self.scorer.originals[kernel.path]
            self.scorer.assign(kernel.path, matrix)
        return self.scorer.net.copy()

    def _compressed(
        self, net: Net, fits: Mapping[str, Rounded], bits: Mapping[str, int]
    ) -> Compressed:
        settings, kernels = self.job.settings, [k for k in self._kernels if k.path in fits]
        constraints = {k.path: [self._constraint(k, fits[k.path], bits[k.path])] for k in kernels}
        masks = dict(self.nonzero)
        if self._trim_to and not self._codebooks:
            masks = {k.path: np.ones(k.variable.shape, bool) for k in kernels} | masks
        for path, keep in masks.items():
            constraints.setdefault(path, []).append(Mask(keep))
        project(net, constraints)
        activations = None
        if settings.activation_bits == 8 and fits:
            activations = activation_ranges(self.job, net, set(fits))

        def unround() -> None:
            # From the middle of its cell, a weight would need many steps to reach another level.
            for kernel in kernels:
                found = fits[kernel.path]
                start = np.clip(found.unrounded - found.matrix(), *_reach(found))
                net.weights[kernel.path].assign(kernel.from_matrix(found.matrix() + start))

        figures = budgets.figures(settings, {k.path: k.size for k in kernels}, bits)
        figures |= {"activation_bits": settings.activation_bits, "folded": self._folded}
        compressed = Compressed(net, constraints, figures, unround, activations, _RATE_FACTOR)
        if self._for_packed_size:
            shorten_floats(compressed)
        return compressed


class NonUniformQuant(UniformQuant):
    """A codebook for each layer. BatchNorm stays, since folding it would scale each channel."""

    _codebooks = True
    _default_bits = 4

    def _fit(
        self, kernel: Kernel, matrix: Array, statistics: Statistics, bits: int, thorough: bool
    ) -> Rounded:
        feedback = self._feedback(kernel, statistics)
        return fit_codebook(matrix, statistics, feedback, bits, thorough, self._keep(kernel))

    def _constraint(self, kernel: Kernel, rounded: Rounded, bits: int) -> Constraint:
        assert rounded.table is not None
        return Codebook(rounded.table, float(rounded.steps.item()), kernel.path in self.nonzero)


def _reach(found: Rounded) -> tuple[Array, Array]:
    """How far a weight may lie from its level, downwards and upwards."""
    gap = 1.0 if found.table is None else np.diff(found.table).max(initial=1.0)
    return -0.49 * gap * found.steps, 0.49 * gap * found.steps
