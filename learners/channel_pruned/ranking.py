"""Each group's channels go in a fixed order, and a level keeps the last ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kerf.nets.channels.coupling import Coupling, Group
from kerf.nets.kernels import Kernel
from kerf.refit.calibration import Calibration
from kerf.refit.elimination import Reader, eliminate, lasso_order
from kerf.utils.arrays import Array


def producers(coupling: Coupling, group: Group) -> list[tuple[Any, int]]:
    """Return the weights that make a group's channels, and how often one occurs in each."""
    found = [
        (part.weight, repeats)
        for parts in coupling.slices.values()
        for part in parts
        if not part.summed
        and (repeats := int((coupling.label[part.numbers] == group.channels[0]).sum()))
    ]
    return [pair for pair in found if len(pair[0].shape) > 1] or found


class Ranking:
    def __init__(self, kernels: Sequence[Kernel], coupling: Coupling) -> None:
        self._kernels = {kernel.path: kernel for kernel in kernels}
        self.rows: dict[str, Array] = {}
        """Each kernel that sums over channels has here the channel of each row of its matrix."""
        for path, kernel in self._kernels.items():
            for part in coupling.slices.get(path, []):
                if part.summed:
                    spread = coupling.along(part, np.arange(coupling.size, dtype=np.int32))
                    self.rows[path] = kernel.to_matrix(spread)[0, :, 0].copy()
        self.norms = _l1_norms(coupling)

    def rank(self, group: Group, calibration: Calibration, criterion: str) -> tuple[Array, Array]:
        """Return the order in which the group's channels go, and the error after each count."""
        readers = [
            Reader(self._kernels[path].matrix(), calibration[path], _rows_of(channels, group))
            for path, channels in self.rows.items()
            if group.channels[0] in channels
        ]
        norms = self.norms[group.channels]
        by_norm = np.argsort(norms, kind="stable")
        if not readers:  # Only a user's own layer, which has no statistics, reads this group.
            return by_norm, np.cumsum([0, *np.sort(norms) ** 2])
        if criterion == "lasso":
            return eliminate(readers, len(norms), lasso_order(readers, len(norms)))
        return eliminate(readers, len(norms), by_norm if criterion == "l1" else None)


def _rows_of(channels: Array, group: Group) -> Array:
    return np.nonzero(group.channels[:, None] == channels)[1].reshape(len(group.channels), -1)


def _l1_norms(coupling: Coupling) -> Array:
    """Return, for each channel, the L1 norm of the filters that make it (Li et al., 2017)."""
    norms = np.zeros(coupling.size)
    for parts in coupling.slices.values():
        for part in parts:
            if not part.summed and len(part.weight.shape) > 1:
                filters = np.moveaxis(np.abs(part.weight.numpy()), part.axis, 0)
                np.add.at(
                    norms, coupling.label[part.numbers], filters.reshape(len(filters), -1).sum(1)
                )
    return norms
