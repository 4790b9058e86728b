"""Where there are samples to calibrate on, a gradual mask tightens by a refit.

That keeps a point more of ResNet-8's accuracy at 90% than the mask's own choice of weights, and
may bring back weights that an earlier stage removed.
"""

import math
from dataclasses import replace

import numpy as np

from kerf.core.execution import Execution
from kerf.evaluation.job import Job
from kerf.nets.kernels import Kernel
from kerf.recovery.constraint import project
from kerf.recovery.masks import GradualMask
from kerf.recovery.prepared import PreparedModel
from kerf.refit.admm import Pruner
from kerf.refit.calibration import Calibration
from kerf.refit.refitter import Fit, Purpose, Refitter
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array

_ITERATIONS = 30
_LARGE_CUT = 0.6
"""A stage that leaves less than this share of the weights gets the refit in order."""


def refit_masks(
    job: Job, execution: Execution, prepared: PreparedModel, share: float, is_last: bool = False
) -> None:
    """Prune this share of the way. A quick fit will do for a small cut before more training."""
    chains, net = prepared.parts.constraints, job.net.with_model(prepared.model)
    masks = {p: x for p, (x, *_) in chains.items() if isinstance(x, GradualMask) and x.lags(share)}
    if not masks or execution.must_stop():
        return

    def solve(_: Purpose, kernel: Kernel, matrix: Array, statistics: Statistics) -> Fit:
        mask = masks[kernel.path]
        pruner = Pruner(np.nan_to_num(matrix), statistics, mask.pattern)
        matrix, keep = pruner.prune(int(mask.zeros_at(share)), _ITERATIONS)
        return Fit(matrix, kernel.from_matrix(keep))

    project(net.weights, chains)
    execution, levels = Execution(devices=execution.devices), dict.fromkeys(masks, share)
    kept = sum(np.count_nonzero(mask.keep.numpy()) for mask in masks.values())
    left = sum(math.prod(mask.keep.shape) - int(mask.zeros_at(share)) for mask in masks.values())
    if is_last or left < _LARGE_CUT * kept:
        source = job.with_net(net.copy())
        found = Refitter(source, Calibration(source, execution), execution).refit(
            levels, solve, net
        )[1]
    else:
        count = max(len(job.calibration_samples) // 4, min(len(job.calibration_samples), 128))
        source = replace(job, net=net, options=replace(job.options, calibration_samples=count))
        calibration = Calibration(source, execution)
        alike = {k.path: Statistics.identity(k.layout.shape).importance for k in source.kernels}
        calibration.importances = alike | {path: mask.importances for path, mask in masks.items()}
        found = Refitter(source, calibration, execution).independently(net, masks, levels, solve)
    for path, keep in found.items():
        masks[path].holding(keep)
