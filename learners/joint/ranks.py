"""A transformer's embedding has no channels to lose, so `auto` offers to factor it."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from kerf.core.space import Unit
from kerf.learners.kernel_learner import Solver
from kerf.learners.low_rank import LowRank, factor_path, ranks_of, size_at, with_factors
from kerf.nets.channels.coupling import Coupling
from kerf.nets.kernels import Kernel
from kerf.nets.net import Net
from kerf.refit.refitter import Purpose
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array, padded

_LEAST_SHARE = 0.1
"""A table with less of the model's weights is not worth one more product for each token."""
_NARROWEST = 1 / 12
"""Below this share of its width, an embedding no longer tells words apart."""


def factorable(kernels: Sequence[Kernel], coupling: Coupling | None) -> list[int]:
    """Return the places of the large tables that are only looked up, and keep their width."""
    free = [
        channel for group in (coupling.groups if coupling else ()) for channel in group.channels
    ]

    def is_narrowed(kernel: Kernel) -> bool:
        parts = coupling.slices.get(kernel.path, []) if coupling else []
        return any(coupling and np.isin(coupling.label[x.numbers], free).any() for x in parts)

    least = _LEAST_SHARE * sum(kernel.size for kernel in kernels)
    tables = ((row, k) for row, k in enumerate(kernels) if k.by_token and k.source is None)
    return [row for row, k in tables if k.size >= least and not is_narrowed(k)]


class Ranks:
    def __init__(self, learner: LowRank, kernels: Sequence[Kernel], rows: Sequence[int]) -> None:
        self._learner, self._count = learner, len(kernels)
        self._kernels = {row: kernels[row] for row in rows if kernels[row] in learner.kernels}
        self.units: list[Unit] = []
        for kernel in self._kernels.values():
            full, *lower = ranks_of(kernel)
            levels = [full, *(rank for rank in lower[1::2] if rank >= _NARROWEST * full)]
            kept = [size_at(kernel, rank) / kernel.size for rank in levels]
            self.units.append(learner.unit(kernel, levels, kept))

    @property
    def rows(self) -> list[int]:
        return list(self._kernels)

    def of_kernels(self, choices: Array) -> tuple[Array, Array]:
        """Return each kernel's rank, or 0 if it stays whole, and the share of its weights left."""
        shape, own = (*choices.shape[:-1], self._count), np.arange(len(self.units))
        ranks, shares = np.zeros(shape, int), np.ones(shape)
        ranks[..., self.rows] = padded([(0, *u.levels[1:]) for u in self.units])[own, choices]
        shares[..., self.rows] = padded([unit.kept for unit in self.units])[own, choices]
        return ranks, shares

    @cached_property
    def _solvers(self) -> dict[str, Solver]:
        return {
            k.path: self._learner.solver(k, k.matrix(), Statistics.identity(k.layout.shape))
            for k in self._kernels.values()
        }

    def matrix(self, kernel: Kernel, rank: int) -> Array:
        return self._solvers[kernel.path](rank, Purpose.ROLLOUT).matrix

    def errors(self, place: int) -> Array:
        """Return the share of the table's energy that each level loses."""
        kernel, levels = self._kernels[self.rows[place]], self.units[place].levels
        first, second = self._solvers[kernel.path](levels[1], Purpose.ROLLOUT).details
        kept = np.cumsum(np.square(first).sum(axis=0) * np.square(second).sum(axis=1))
        lost = 1 - kept[np.array(levels[1:], int) - 1] / np.square(kernel.matrix()).sum()
        return np.maximum.accumulate([0, *np.maximum(lost, 1e-6)])

    def factored(self, net: Net, ranks: Array) -> Net:
        found = {
            kernel.path: self._solvers[kernel.path](ranks[row], Purpose.ROLLOUT).details
            for row, kernel in self._kernels.items()
            if ranks[row]
        }
        return with_factors(net, found) if found else net

    def renamed(
        self, levels: Mapping[str, float], ranks: Array, gentlest: float
    ) -> dict[str, float]:
        """Return a later stage's levels: a table's own for its first factor, and the gentlest."""
        found = dict(levels)
        for row, kernel in self._kernels.items():
            if ranks[row] and kernel.name in found:
                found[f"{factor_path(kernel.layer_path)}/embeddings"] = found.pop(kernel.name)
                found[kernel.layer_path] = gentlest
        return found
