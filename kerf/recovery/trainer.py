"""The training loop keeps a net within its constraints while it learns."""

import math
import statistics
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.execution import Execution
from kerf.data_sources.augment import Augmentation
from kerf.evaluation.job import Job
from kerf.recovery.prepared import PreparedModel
from kerf.recovery.progress import Progress
from kerf.recovery.step import Recipe, traced_step
from kerf.utils.arrays import generator

_LOSS_SCALES = (1024.0, 32.0, 1.0, 1 / 32)
"""The first keeps small gradients within float16's range. A batch that overflows takes the next."""
_PATIENCE = 20
"""After this many batches in a row that can't be learned from, the fault is in the weights."""


def train(
    job: Job, prepared: PreparedModel, recipe: Recipe, execution: Execution, deadline: float
) -> list[float]:
    """Train a compiled model in place, settle it, and return each step's loss.

    The loss is NaN for a batch whose loss or gradient was not finite.
    """
    seed, held = job.options.seed, [*prepared.constraints, *prepared.ranges]
    _seed_random_layers(prepared.model, seed)
    prepared.steps.assign(recipe.steps)
    prepared.optimizer.build(prepared.trainable_weights)
    state = [*prepared.model.variables, *(weight for each in held for weight in each.weights[::-1])]
    progress = Progress(execution, recipe, state, prepared.optimizer.variables, deadline)
    run = traced_step(job, prepared, recipe, execution.devices)
    batches = job.data.train.shuffled(recipe.batch_size, seed, len(progress.losses))
    scales = _LOSS_SCALES if job.precision == "float16" else (1.0,)
    for step, place in progress:
        _move_to(prepared, place)
        inputs = (batch := next(batches)).inputs
        if recipe.augmentation != Augmentation():
            inputs = [recipe.augmentation(inputs[0], generator(seed, "augment", step))]
        usual = tf.constant(_usual(progress.losses))
        parts = [list(map(tf.constant, part)) for part in (inputs, batch.labels, batch.weights)]
        tries = (float(run(usual, tf.constant(scale), *parts)) for scale in scales)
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
    prepared.settle()
    return progress.losses


def _usual(losses: list[float]) -> float:
    """Return the recent loss, or that of a guess if it is more."""
    recent = [abs(loss) for loss in losses[-_PATIENCE:] if math.isfinite(loss)]
    return max(statistics.median_low(recent or [1.0]), 1.0)


def _move_to(prepared: PreparedModel, place: float) -> None:
    """A run that is short of time skips steps of the schedule."""
    prepared.step.value.assign(int(place), read_value=False)
    prepared.before_step()


def _seed_random_layers(model: Any, seed: int) -> None:
    """Dropout draws from the run's seed, whatever state the model came with."""
    states = [v for v in model.variables if v.name == "seed_generator_state"]
    for index, state in enumerate(states):
        state.assign([generator(seed, "dropout", index).integers(2**31), 0])
