"""`low-rank` replaces a layer by two thin ones whose product has nearly the same outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
from keras import layers

from kerf.core.budgets import budget_report, require_reachable
from kerf.core.errors import KerfError
from kerf.core.space import Space, Unit, additive_cost
from kerf.learners.base import Levels
from kerf.learners.kernel_learner import KernelLearner, Solver
from kerf.nets.kernels import CONVOLUTIONS, Kernel, is_stock
from kerf.nets.net import Net
from kerf.nets.profile import first_input
from kerf.nets.rewrite import Edit, custom_objects
from kerf.nets.tree import hooked, layers_by_path, path_of
from kerf.recovery.compressed import Compressed
from kerf.recovery.hints import whole_hints
from kerf.refit.refitter import Fit
from kerf.refit.statistics import Statistics, block_product
from kerf.utils.arrays import Array

_DEFAULT_PARAMETERS = 0.5
_RANK_RATIO = 0.93
"""Each level has this share of the rank before it, so a plan can come within 7% of any budget."""
_RATE_FACTOR = 0.5
"""Both factors move at each step, so their product moves twice as far as one kernel would."""


class LowRank(KernelLearner):
    level_name = "rank"
    adds_layers = True

    def prepare(self) -> None:
        if (graph := self.job.net.graph) is None:
            raise KerfError(
                "low-rank adds layers to a model's graph, and this subclassed model could not be "
                "opened. Rebuild it as a Functional model, or use weight-sparse or a quantizer."
            )
        outer = (step.operation for step in graph.steps if isinstance(step.operation, layers.Layer))
        self._inner = {id(x) for each in outer for path, x in layers_by_path(each).items() if path}
        super().prepare()

    def misfit(self, kernel: Kernel) -> str | None:
        layer = self.job.net.layers[kernel.layer_path]
        pointwise = is_stock(layer, *CONVOLUTIONS) and max(*layer.kernel_size, layer.groups) == 1
        if id(layer) in self._inner:
            return "it is part of another layer, which has no place for a second factor"
        if not (pointwise or is_stock(layer, layers.Dense, layers.Embedding)):
            return "only dense layers, 1x1 convolutions and embeddings are factored"
        if kernel.variable.constraint is not None:
            return "its constraint would not hold for a product of two factors"
        return super().misfit(kernel) if ranks_of(kernel)[1:] else "two factors would be no smaller"

    def make_space(self) -> Space:
        """The budget is a share of the original's parameters, whatever earlier stages removed."""
        units, sizes = [], []
        for kernel in self.kernels:
            sizes.append(np.array([size_at(kernel, rank) for rank in ranks_of(kernel)]))
            units.append(self.unit(kernel, ranks_of(kernel), sizes[-1] / kernel.size))
        fixed = self.job.net.model.count_params() - sum(k.size for k in self.kernels)
        share = additive_cost(sizes, fixed, self.job.teacher.model.count_params())
        default = 1.0 if self.budgets.levels_given else _DEFAULT_PARAMETERS
        space = Space(units, share, self.budgets.keep_params or default)
        least = float(share(space.harshest))
        require_reachable("keep_params", space.budget, least, "with every layer at rank 1")
        return space

    def broken_rule(self, unit: Unit, level: float) -> str | None:
        rule = f"the rank of {unit.name!r} is a whole number from 1 to {unit.levels[0]}"
        return None if level in range(1, int(unit.levels[0]) + 1) else rule

    def solver(self, kernel: Kernel, matrix: Array, statistics: Statistics) -> Solver:
        if kernel.kind == "embedding":
            statistics = replace(statistics, hessian=[self._token_shares[kernel.path]])
        turn = np.transpose if kernel.by_token else np.asarray
        if kernel.by_token:
            statistics = replace(statistics, importance=np.ones(matrix.shape[:2], np.float32))
        first, second = factors(turn(matrix[0])[None], statistics)

        def solve(level: float, _: object) -> Fit:
            if size_at(kernel, rank := int(level)) == kernel.size:
                return Fit(matrix)
            kept = [first[:, :rank].copy(), second[:rank].copy()]
            return Fit(turn(kept[0] @ kept[1])[None], kept)

        return solve

    @cached_property
    def _token_shares(self) -> dict[str, Array]:
        """An embedding's rows are one-hot, so its Hessian is a diagonal of token frequencies."""
        job, tables = self.job, [k for k in self.kernels if k.kind == "embedding"]
        counts = {kernel.path: np.zeros(kernel.variable.shape[0]) for kernel in tables}

        def record(seen: list[Array], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            seen.append(np.asarray(first_input(args, kwargs), int))
            return call(*args, **kwargs)

        for batch in job.batches(job.calibration_samples):
            real, net = self.calibration.padding.of(batch.inputs), job.net
            calls: dict[str, list[Array]] = {kernel.path: [] for kernel in tables}
            with hooked((net.layers[k.layer_path], partial(record, calls[k.path])) for k in tables):
                net(batch.inputs)
            for path, seen in calls.items():
                for call, tokens in enumerate(seen):
                    mask = real(path, call)
                    np.add.at(counts[path], (tokens if mask is None else tokens[mask]).ravel(), 1)
        # A tenth of the weight is spread evenly, for the tokens that so few samples lack.
        return {p: np.array([n / (n.mean() + 1e-30) + 0.1], np.float32) for p, n in counts.items()}

    def apply(self, levels: Levels) -> Compressed:
        smaller = any(size_at(k, levels.get(k.name, k.size)) < k.size for k in self.kernels)
        net, found = self.refit(levels if smaller else {})
        net, hints = with_factors(net, found), whole_hints(self.job.net)
        compressed = Compressed(net, rate_factor=_RATE_FACTOR, hints=hints)
        if not self.budgets.levels_given:
            reached = net.model.count_params() / self.job.teacher.model.count_params()
            compressed.figures["budgets"] = {
                "keep_params": budget_report(self.space.budget, reached)
            }
        return compressed


def with_factors(net: Net, found: Mapping[str, Sequence[Array] | None]) -> Net:
    """Return a copy in which each of these kernels, by path, is the product of its two factors."""
    edits, weights = {}, {}
    for path, (first, second) in ((path, pair) for path, pair in found.items() if pair):
        at, variable = path.rpartition("/")[0], net.weights[path]
        layer, taps = net.layers[at], variable.shape[:-2]
        pair = _factored(net, layer, len(second))
        edits[id(layer)] = Edit(layers=pair)
        added = at.removesuffix(path_of(layer)) + path_of(pair[0])
        weights[f"{added}/{variable.name}"] = first.reshape(*taps, -1, len(second))
        weights[f"{at}/kernel"] = second.reshape(*taps, *second.shape)
    return net.copy(edits, weights)


def factors(matrix: Array, statistics: Statistics) -> tuple[Array, Array]:
    """Return A and B, where A[:, :r] @ B[:r] has the least output error of any matrix of rank r.

    With H = L L^T, D^2 the outputs' importance and U S V^T = L^T W D, they are A = W D V and
    B = V^T D^-1 (reduced-rank regression; Izenman, 1975), with their norms evened out.
    """
    roots = [
        np.sqrt(block) if statistics.is_diagonal else np.linalg.cholesky(block).swapaxes(1, 2)
        for block in statistics.hessian
    ]
    importance = np.sqrt(statistics.importance[0])
    directions = np.linalg.svd(block_product(roots, matrix)[0] * importance, full_matrices=False)[2]
    first, second = (matrix[0] * importance) @ directions.T, directions / importance
    balance = np.sqrt((np.linalg.norm(first, axis=0) + 1e-12) / np.linalg.norm(second, axis=1))
    return (first / balance).astype(np.float32), (second * balance[:, None]).astype(np.float32)


def size_at(kernel: Kernel, rank: float) -> int:
    """Return the weights left at this rank. Where two factors are no smaller, the kernel stays."""
    return int(min(rank * sum(kernel.layout.shape[1:]), kernel.size))


def ranks_of(kernel: Kernel) -> list[int]:
    most = (kernel.size - 1) // sum(kernel.layout.shape[1:])
    ladder = (most * _RANK_RATIO ** np.arange(200)).astype(int)
    ladder -= np.where(ladder > 48, ladder % 4, 0)  # Vector units take four floats at a time.
    return [min(kernel.layout.shape[1:]), *sorted(set(ladder.tolist()) - {0}, reverse=True)]


def factor_path(path: str) -> str:
    return f"{path}_factor"


def _factored(net: Net, layer: Any, rank: int) -> list[Any]:
    """Return two layers. The second keeps the name, the bias and the activation."""
    config, name = layer.get_config(), factor_path(layer.name)
    while any(other.name == name for other in net.layers.values()):
        name += "_"
    first = config | {"name": name, "activity_regularizer": None}
    with keras.saving.custom_object_scope(custom_objects(net.model)):
        if isinstance(layer, layers.Embedding):
            shared = {key: config[key] for key in ("name", "dtype", "trainable")}
            second = layers.Dense(layer.output_dim, use_bias=False, **shared)
            return [layers.Embedding.from_config(first | {"output_dim": rank}), second]
        dense = isinstance(layer, layers.Dense)
        first |= {"units" if dense else "filters": rank, "use_bias": False, "activation": None}
        config |= {} if dense else {"strides": 1}
        return [type(layer).from_config(each) for each in (first, config)]
