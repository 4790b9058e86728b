"""Training may stop before its gradual masks are final. A refit then does the rest."""

from kerf.core.execution import Execution
from kerf.evaluation.job import Job
from kerf.nets.kernels import Kernel
from kerf.recovery.compressed import Compressed
from kerf.recovery.constraint import project
from kerf.recovery.masks import GradualMask
from kerf.refit.admm import Pruner
from kerf.refit.calibration import Calibration
from kerf.refit.refitter import Fit, Purpose, Refitter
from kerf.refit.statistics import Statistics
from kerf.utils.arrays import Array

_ITERATIONS = 30


def finish_pruning(job: Job, trained: Compressed, execution: Execution) -> None:
    chains = trained.constraints.items()
    masks = {p: x for p, (x, *_) in chains if isinstance(x, GradualMask) and not x.is_final}

    def solve(_: Purpose, kernel: Kernel, matrix: Array, statistics: Statistics) -> Fit:
        mask = masks[kernel.path]
        matrix, keep = Pruner(matrix, statistics, mask.pattern).prune(mask.zeros[1], _ITERATIONS)
        return Fit(matrix, kernel.from_matrix(keep))

    if masks:
        project(trained.net.weights, trained.constraints)
        source = job.with_net(trained.net.copy())
        refitter = Refitter(source, Calibration(source, execution), execution)
        for path, keep in refitter.refit(dict.fromkeys(masks, 0), solve, trained.net)[1].items():
            masks[path].holding(keep)
