"""FLOPs, parameters and time are functions of how many channels each group keeps."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from kerf.core.workload import Workload
from kerf.evaluation.job import Job
from kerf.nets.channels.coupling import Coupling
from kerf.nets.kernels import Kernel
from kerf.targets.deployment import Deployment
from kerf.utils.arrays import Array

Share = Callable[[Array], Array]
"""This maps the channels kept in each group (..., groups) to a share of the original cost."""

_TIMED_WIDTHS = 16
"""This many widths of a kernel are timed, which is enough to find the stairs of its tiles."""
_TILE = 16
"""x86 kernels compute this many outputs at once. With AVX-512, wider layers go by two tiles."""


class Widths:
    """This gives the share of each tracked axis that is left. It is linear in the counts."""

    def __init__(self, coupling: Coupling, axes: Sequence[Array]) -> None:
        self._full = np.array([len(group.channels) for group in coupling.groups])
        samples = [group.channels[0] for group in coupling.groups]
        uses = [np.bincount(coupling.label[n], minlength=coupling.size)[samples] for n in axes]
        self._uses = np.array(uses, dtype=float).reshape(len(axes), len(samples)).T
        self._lengths = np.array([max(len(numbers), 1) for numbers in axes])

    def __call__(self, counts: Array) -> Array:
        return 1 - (self._full - counts) @ self._uses / self._lengths


def _shares(coupling: Coupling, terms: Sequence[Sequence[Array]]) -> Callable[[Array], Array]:
    """Return, for each term, the product of its axes' widths."""
    depth = max(1, *map(len, terms))
    nothing = np.zeros(0, dtype=int)
    widths = Widths(coupling, [a for axes in terms for a in (*axes, *[nothing] * depth)[:depth]])
    return lambda counts: widths(counts).reshape(*counts.shape[:-1], -1, depth).prod(axis=-1)


def _products(coupling: Coupling, terms: Sequence[tuple[float, Sequence[Array]]]) -> Share:
    """Return a sum of amounts, each of which shrinks with the product of its axes' widths."""
    shares = _shares(coupling, [axes for _, axes in terms])
    amounts = np.array([amount for amount, _ in terms], dtype=float)
    return lambda counts: shares(counts) @ amounts / amounts.sum()


def _axes(coupling: Coupling, path: str) -> list[Array]:
    return [part.numbers for part in coupling.slices.get(path, [])]


def _output_axes(coupling: Coupling, path: str) -> list[Array]:
    return [part.numbers for part in coupling.slices.get(path, []) if not part.summed]


def kernel_shares(
    coupling: Coupling, kernels: Sequence[Kernel]
) -> Callable[[Array], tuple[Array, Array]]:
    """Return what is left of each kernel's weights, and of its outputs."""
    weights = _shares(coupling, [_axes(coupling, k.path) for k in kernels])
    outputs = _shares(coupling, [_output_axes(coupling, k.path) for k in kernels])
    return lambda counts: (weights(counts), outputs(counts))


def parameters(job: Job, coupling: Coupling) -> Share:
    weights = job.net.weights.items()
    return _products(coupling, [(math.prod(w.shape), _axes(coupling, p)) for p, w in weights])


def flops(job: Job, coupling: Coupling) -> Share:
    positions, heads = job.profile.positions, coupling.trace.heads
    terms = [
        (2.0 * positions.get(k.path, 0) * k.size, _axes(coupling, k.path)) for k in job.kernels
    ]
    for path, amount in job.profile.attention_flops.items():
        terms.append((amount, [heads[path]] if path in heads else []))
    return _products(coupling, terms)


def workload(job: Job, kernel: Kernel) -> tuple[Workload, int]:
    """Return the kernel as a plain convolution, and how many times that runs."""
    groups, inputs, outputs = kernel.layout.shape
    positions = job.profile.positions[kernel.path]
    spatial = kernel.kind in ("convolution", "depthwise", "transposed")
    taps = math.prod(kernel.variable.shape[:-2]) if spatial else 1
    if groups > 1 and inputs == taps:
        return Workload(True, positions, taps, groups * outputs, groups * outputs), 1
    return Workload(False, positions, taps, inputs // taps, outputs), groups


class KernelWidths:
    """This gives the input and output channels that each kernel's workload is left with."""

    def __init__(self, job: Job, coupling: Coupling) -> None:
        self.kernels = [kernel for kernel in job.kernels if job.profile.positions.get(kernel.path)]
        self.loads = [workload(job, kernel) for kernel in self.kernels]
        axes = []
        for kernel in self.kernels:
            parts = coupling.slices.get(kernel.path, [])
            for summed in (True, False):
                found = [part.numbers for part in parts if part.summed == summed]
                axes.append(found[0] if found else np.zeros(0, dtype=int))
        self._widths = Widths(coupling, axes)
        self.outputs = np.array([load.outputs for load, _ in self.loads])

    def __call__(self, counts: Array) -> tuple[Array, Array]:
        """Return each kernel's share of its inputs, and its number of outputs."""
        shares = self._widths(counts)
        return shares[..., 0::2], np.rint(shares[..., 1::2] * self.outputs).astype(int)


def has_tiles_to_give(job: Job) -> bool:
    """Say whether most of the arithmetic is in layers that are more than one tile wide."""
    wide = sum(
        job.profile.positions[kernel.path] * kernel.size
        for kernel in job.kernels
        if kernel.path in job.profile.positions and workload(job, kernel)[0].outputs > _TILE
    )
    return 2 * wide > job.profile.flops / 2


def tiled_flops(job: Job, coupling: Coupling) -> Share:
    """Count FLOPs as a CPU spends them: it computes outputs a tile at a time, needed or not."""
    widths = KernelWidths(job, coupling)
    each = np.array(
        [
            n * load.positions * load.taps * (1 if load.depthwise else load.inputs)
            for load, n in widths.loads
        ],
        dtype=float,
    )

    def tiles(outputs: Array) -> Array:
        return np.where(outputs > _TILE, 2 * np.ceil(outputs / (2 * _TILE)), 1)

    total = tiles(widths.outputs) @ each

    def share(counts: Array) -> Array:
        inputs, outputs = widths(counts)
        return (inputs * tiles(outputs)) @ each / total

    return share


def timed_workloads(load: Workload) -> list[Workload]:
    """Return the grid to time for a kernel: every few output widths, at two input widths."""
    step = max(4, 2 ** math.ceil(math.log2(load.outputs / _TIMED_WIDTHS)))
    outputs = sorted({1, *range(step, load.outputs, step), load.outputs})
    inputs = (max(load.inputs // 4, 1), load.inputs)
    return [
        load._replace(inputs=o if load.depthwise else i, outputs=o) for i in inputs for o in outputs
    ]


class Timings:
    """This estimates each kernel from the table, and the rest in proportion to the activations.

    A runtime computes outputs in tiles, so time climbs in stairs with them, and is close to
    linear in the inputs.
    """

    def __init__(self, job: Job, coupling: Coupling, deployment: Deployment, bits: int) -> None:
        self._widths = widths = KernelWidths(job, coupling)
        self._deployment, self.kernels = deployment, widths.kernels
        grids = [timed_workloads(load._replace(bits=bits)) for load, _ in widths.loads]
        wanted = list(dict.fromkeys(load for grid in grids for load in grid))
        times = dict(zip(wanted, deployment.milliseconds(wanted), strict=True))
        self._bases, self._slopes = np.zeros((2, len(grids), widths.outputs.max() + 1))
        for index, (grid, (load, repeats)) in enumerate(zip(grids, widths.loads, strict=True)):
            measured = np.array([times[each] for each in grid]).reshape(2, -1) * repeats
            # Noise only ever adds time, and a narrower layer must never cost more.
            narrow, wide = np.minimum.accumulate(measured[:, ::-1], axis=1)[:, ::-1]
            span = 1 - grid[0].inputs / load.inputs
            flat = load.depthwise or not span
            slope = 0 * wide if flat else np.clip((wide - narrow) / span, 0, wide)
            stairs = np.searchsorted(
                [each.outputs for each in grid[: len(wide)]], np.arange(load.outputs + 1)
            )
            self._bases[index, : len(stairs)] = np.maximum.accumulate(wide - slope)[stairs]
            self._slopes[index, : len(stairs)] = np.maximum.accumulate(slope)[stairs]
        self._activations = _products(
            coupling,
            [
                (job.profile.positions[k.path] * load.outputs, _output_axes(coupling, k.path))
                for k, (load, _) in zip(widths.kernels, widths.loads, strict=True)
            ],
        )
        self._full = float(self.each(np.array([len(g.channels) for g in coupling.groups])).sum())

    def each(self, counts: Array) -> Array:
        """Return the milliseconds of each kernel."""
        (inputs, outputs), rows = self._widths(counts), np.arange(len(self.kernels))
        return self._bases[rows, outputs] + self._slopes[rows, outputs] * inputs

    @cached_property
    def _rest(self) -> float:
        return max(self._deployment.original_milliseconds() - self._full, 0.0)

    def share(self, counts: Array, each: Array | None = None) -> Array:
        """Return the share of the original's time, with these kernels' timings or others."""
        each = self.each(counts) if each is None else each
        return (each.sum(axis=-1) + self._rest * self._activations(counts)) / (
            self._full + self._rest
        )
