"""Each weight of a prepared model gets a rate that suits its size."""

import math

import numpy as np

from kerf.evaluation.job import Job
from kerf.nets.kernels import find_kernels
from kerf.recovery.optimizer import Optimizer, Rate
from kerf.recovery.prepared import PreparedModel

_RELATIVE_RATE = 0.04
"""A kernel's peak step is this share of its root mean square."""
_VECTOR_RATE = 0.014
"""This is for biases and normalisation weights, which must move far to rebalance a pruned layer."""


def optimizer_for(
    job: Job, prepared: PreparedModel, batch_size: int, peak: float | None, factor: float = 1.0
) -> Optimizer:
    """`peak` is one rate for all weights. Without it, `factor` multiplies the automatic ones."""
    rates = {id(w): Rate(peak or _VECTOR_RATE * factor) for w in prepared.model.weights}
    for constraint in (*prepared.constraints, *prepared.ranges):
        rates |= {id(weight): Rate(constraint.rate) for weight in constraint.weights}
    for kernel in find_kernels(job.net.with_model(prepared.model))[0]:
        values, chain = kernel.variable.numpy(), prepared.parts.constraints.get(kernel.path, ())
        scales = chain[0].relative_scales(values.shape) if chain else None
        squares = np.square(values if scales is None else values / scales).sum(dtype=float)
        rate = _RELATIVE_RATE * factor * math.sqrt(squares / max(np.count_nonzero(values), 1))
        # Muon costs about 20 * side FLOPs a weight, and the step itself 6 for each use.
        uses = job.profile.positions.get(kernel.path, 0) * batch_size
        side = min(values.shape[-1], kernel.size // values.shape[-1])
        cheap = 10 * side <= uses or kernel.size * side < 5_000_000
        muon = kernel.kind in ("convolution", "dense") and side >= 8 and cheap
        rates[id(kernel.variable)] = Rate(
            peak or rate, muon, scales if scales is None else scales.tolist()
        )
    return Optimizer([rates.get(id(weight), Rate(0.0)) for weight in prepared.weights])
