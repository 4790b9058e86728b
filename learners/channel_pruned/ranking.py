"""For each group, the order in which its channels go. A level keeps the last ones."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from kerf.evaluation.subject import Job
from kerf.nets.channels.coupling import Coupling, Group
from kerf.refit.elimination import Reader, eliminate, lasso_order
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array


def producers(coupling: Coupling, group: Group) -> list[tuple[Any, int]]:
    """The weights that make a group's channels, each with how often one channel occurs in it."""
    found = [
        (part.weight, repeats)
        for parts in coupling.slices.values()
        for part in parts
        if not part.summed
        and (repeats := int((coupling.label[part.numbers] == group.channels[0]).sum()))
    ]
    return [pair for pair in found if len(pair[0].shape) > 1] or found


class Ranking:
    def __init__(self, job: Job, coupling: Coupling, statistics: Mapping[str, Statistics]) -> None:
        self._coupling = coupling
        self.rows: dict[str, Array] = {}
        """For each kernel that sums over channels, the channel of each row of its matrix."""
        kernels = {kernel.path: kernel for kernel in job.kernels}
        for path, kernel in kernels.items():
            for part in coupling.slices.get(path, []):
                if part.summed:
                    spread = coupling.along(part, np.arange(coupling.size, dtype=np.int32))
                    self.rows[path] = kernel.to_matrix(spread)[0, :, 0].copy()
        everyone = _l1_norms(coupling)
        self.norms = [everyone[group.channels] for group in coupling.groups]
        self.errors: list[Array] = []
        self._orders: list[Array] = []
        criterion = job.settings.channel_criterion
        for group, norms in zip(
            job.console.track(coupling.groups, "rank"), self.norms, strict=True
        ):
            readers = [
                Reader(kernels[path].matrix(), statistics[path], _rows_of(channels, group))
                for path, channels in self.rows.items()
                if group.channels[0] in channels
            ]
            rank = partial(_ranked, readers, norms, criterion)
            order, errors = job.checkpoint.remember(("rank", group.name), rank)
            self._orders.append(group.channels[order])
            self.errors.append(errors if readers else np.cumsum([0, *np.sort(norms) ** 2]))

    def keep(self, counts: Array) -> Array:
        """A flag for each channel of the model."""
        keep = np.ones(self._coupling.size, dtype=bool)
        for order, count in zip(self._orders, counts, strict=True):
            keep[order[: len(order) - count]] = False
        return keep


def _ranked(readers: list[Reader], norms: Array, criterion: str) -> tuple[Array, Array]:
    order = None
    # Only a user's own layer, which has no statistics, reads a group without readers.
    if criterion == "l1" or not readers:
        order = np.argsort(norms, kind="stable")
    elif criterion == "lasso":
        order = lasso_order(readers, len(norms))
    return eliminate(readers, len(norms), order)


def _rows_of(channels: Array, group: Group) -> Array:
    return np.nonzero(group.channels[:, None] == channels)[1].reshape(len(group.channels), -1)


def _l1_norms(coupling: Coupling) -> Array:
    """For each channel, the L1 norm of the filters that make it (Li et al., 2017)."""
    norms = np.zeros(coupling.size)
    for parts in coupling.slices.values():
        for part in parts:
            if not part.summed and len(part.weight.shape) > 1:
                filters = np.moveaxis(np.abs(part.weight.numpy()), part.axis, 0)
                np.add.at(
                    norms, coupling.label[part.numbers], filters.reshape(len(filters), -1).sum(1)
                )
    return norms
