"""The training loop keeps a net within its constraints while it learns."""

import math
import statistics

import numpy as np
import tensorflow as tf

from kerf.core.constraint import Constraints, projected
from kerf.core.execution import Execution
from kerf.data_sources.augment import Augmentation
from kerf.evaluation.job import Job
from kerf.nets.net import Net
from kerf.recovery.compressed import Compressed
from kerf.recovery.progress import Progress
from kerf.recovery.step import Recipe, apply_keras_constraints, traced_step
from kerf.utils.arrays import generator

_WARM_UP = 0.05
"""The rate rises over this share of the steps, while the optimizer's averages are still noisy."""
_LOSS_SCALES = (1024.0, 32.0, 1.0, 1 / 32)
"""The first keeps small gradients within float16's range. A batch that overflows takes the next."""
_PATIENCE = 20
"""After this many batches in a row that can't be learned from, the fault is in the weights."""


def train(
    job: Job, student: Compressed, recipe: Recipe, execution: Execution, deadline: float
) -> list[float]:
    """Train the net in place, project it onto its constraints, and return each step's loss.

    The loss is NaN for a batch whose loss or gradient was not finite.
    """
    net, constraints, seed = student.net, student.constraints, job.options.seed
    _seed_random_layers(net, seed)
    state = [*net.model.variables, *(v for c in student.all_constraints() for v in c.state())]
    progress = Progress(execution, recipe, state, deadline)
    run, optimizer_state = traced_step(job, student, progress.recipe, execution.devices)
    progress.resume(optimizer_state)
    batches = job.data.train.shuffled(recipe.batch_size, seed, len(progress.losses))
    scales = _LOSS_SCALES if job.precision == "float16" else (1.0,)
    for step, place in progress:
        advance(net, constraints, int(place), recipe.steps)
        inputs = (batch := next(batches)).inputs
        if recipe.augmentation != Augmentation():
            inputs = [recipe.augmentation(inputs[0], generator(seed, "augment", step))]
        numbers = (step + 1.0, _schedule(place, recipe.steps), _usual(progress.losses))
        parts = [list(map(tf.constant, part)) for part in (inputs, batch.labels, batch.weights)]
        tries = (float(run(*map(tf.constant, (*numbers, scale)), *parts)) for scale in scales)
        progress.losses.append(next(filter(math.isfinite, tries), math.nan))
        if np.isnan(progress.losses[-_PATIENCE:]).sum() == _PATIENCE:
            execution.console.warn(
                "Training diverged and was stopped. Try a lower --learning_rate."
            )
            break
    else:
        if skipped := int(np.isnan(progress.losses).sum()):
            execution.console.warn(
                f"Training left out {skipped} of {len(progress.losses):,} batches, whose loss or "
                "gradient overflowed. Look for extreme values in the data and its labels."
            )
    advance(net, constraints, recipe.steps, recipe.steps)
    apply_keras_constraints(net, constraints)
    project(net, constraints)
    return progress.losses


def _usual(losses: list[float]) -> float:
    """Return the recent loss, or that of a guess if it is more."""
    recent = [abs(loss) for loss in losses[-_PATIENCE:] if math.isfinite(loss)]
    return max(statistics.median_low(recent or [1.0]), 1.0)


def project(net: Net, constraints: Constraints) -> None:
    for path, chain in constraints.items():
        net.weights[path].assign(projected(net.weights[path].numpy(), chain))


def advance(net: Net, constraints: Constraints, step: int, steps: int) -> None:
    for path, chain in constraints.items():
        for constraint in chain:
            constraint.advance(step, steps, net.weights[path])


def _schedule(step: float, steps: int) -> float:
    """Return the share of the peak rate, which rises linearly and then falls to zero."""
    return min(
        (step + 1) / max(_WARM_UP * steps, 1), (steps - step) / ((1 - _WARM_UP) * steps), 1.0
    )


def _seed_random_layers(net: Net, seed: int) -> None:
    """Dropout draws from the run's seed, whatever state the model came with."""
    states = [v for v in net.model.variables if v.name == "seed_generator_state"]
    for index, state in enumerate(states):
        state.assign([generator(seed, "dropout", index).integers(2**31), 0])
