"""Trimming brings a file whose size follows its values down to --max_bytes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from kerf.core.checkpoint import Checkpoint
from kerf.evaluation.job import Job
from kerf.nets.kernels import Kernel, find_kernels
from kerf.recovery.compressed import Compressed
from kerf.recovery.levels import Grid
from kerf.recovery.masks import Mask
from kerf.refit.calibration import Calibration
from kerf.refit.statistics import Statistics
from kerf.targets.deployment import Deployment
from kerf.utils.arrays import Array

_BITS_SAVED = 3.0
"""The entropy coder saves about this many when a small weight becomes zero."""
_MOST_TRIMMED = 0.25
"""Beyond this share of the nonzero weights the plan was wrong, and the run says so."""


def fit_into_bytes(
    job: Job, compressed: Compressed, deployment: Deployment, room: float = 0
) -> int:
    """Make the last changes that the file's size calls for, and return the weights trimmed."""
    shorten_floats(compressed, deployment)
    if not compressed.most_bytes:
        return 0

    def measure() -> int:
        return deployment.file_bytes(compressed.net, compressed.quantized(job))

    if (size := measure()) <= (budget := (1 - room) * compressed.most_bytes):
        return 0
    unsaved = replace(deployment.execution, checkpoint=Checkpoint())
    statistics = Calibration(job.with_net(compressed.net), unsaved).diagonals
    return trim(compressed, statistics, measure, budget, size)


def shorten_floats(compressed: Compressed, deployment: Deployment) -> None:
    """Round the scales and the biases to 16 bits, where a coder then spends nothing on the rest."""
    if not (deployment.requested and deployment.target.codes_floats):
        return

    def short(values: Array) -> Array:
        return values.astype(ml_dtypes.bfloat16).astype(values.dtype)

    for kernel in find_kernels(compressed.net)[0]:
        for constraint in compressed.constraints.get(kernel.path, ()):
            if isinstance(constraint, Grid) and constraint.bits < 8:
                constraint.change_scales(short, kernel.variable)
                if kernel.bias is not None:
                    kernel.bias.assign(short(kernel.bias.numpy()))


def trim(
    compressed: Compressed,
    statistics: Mapping[str, Statistics],
    measure: Callable[[], int],
    budget: float,
    size: int,
) -> int:
    """Zero the least telling weights, as many of each kernel's, until the file fits.

    Returns how many went. If it can't be made to fit, none does.
    """
    pairs = [
        (kernel, chain[-1])
        for kernel in find_kernels(compressed.net)[0]
        if (chain := compressed.constraints.get(kernel.path, ()))
        and isinstance(chain[0], Grid)
        and isinstance(chain[-1], Mask)
    ]
    starts = [(kernel.variable.numpy(), mask.keep.numpy()) for kernel, mask in pairs]
    ranks = [_ranks(kernel, statistics[kernel.path]) for kernel, _ in pairs]
    nonzero, share = sum(np.count_nonzero(weight) for weight, _ in starts), 0.0
    earlier = np.inf
    while (over := size - budget) > 0:
        # Where the last zeros saved nothing, the next step is larger, so that this ends soon.
        share += max(8 * over / _BITS_SAVED / max(nonzero, 1), 0.001, share * (over >= earlier))
        earlier = over
        if share > _MOST_TRIMMED:
            _keep_from(0.0, pairs, starts, ranks)
            return 0
        _keep_from(share, pairs, starts, ranks)
        size = measure()
    return int(sum((rank < share).sum() for rank in ranks))


def _ranks(kernel: Kernel, statistics: Statistics) -> Array:
    """Return, for each weight, the share of the nonzero ones that matter less. Zeros get 1."""
    saliency = np.square(kernel.matrix()) * statistics.diagonal[..., None]
    saliency = kernel.from_matrix(saliency * statistics.importance[:, None, :])
    ranks, live = np.ones(saliency.shape), kernel.variable.numpy() != 0
    ranks[live] = (np.argsort(np.argsort(saliency[live], kind="stable")) + 0.5) / max(live.sum(), 1)
    return ranks


def _keep_from(
    share: float,
    pairs: Sequence[tuple[Kernel, Mask]],
    starts: Sequence[tuple[Array, Array]],
    ranks: Sequence[Array],
) -> None:
    for (kernel, mask), (weight, keep), rank in zip(pairs, starts, ranks, strict=True):
        mask.keep.assign(keep & (rank >= share))
        kernel.variable.assign(mask.project(weight))
