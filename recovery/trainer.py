"""The training loop. It keeps to the clock, and can go on from a checkpoint."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.constraint import Constraints, projected
from kerf.data_sources.augment import Augmentation
from kerf.evaluation.subject import Job
from kerf.learners.base import Compressed
from kerf.nets.net import Net
from kerf.recovery.pace import Pace
from kerf.recovery.step import Recipe, traced_step
from kerf.utils.arrays import Array, generator
from kerf.utils.bundles import digest

_WARM_UP = 0.05
SAVE_SECONDS = 20.0


def train(job: Job, student: Compressed, recipe: Recipe, deadline: float) -> list[float]:
    """Train the net in place, project it onto its constraints, and return each step's loss."""
    settings, net, constraints = job.settings, student.net, student.constraints
    _seed_random_layers(net, settings.seed)
    state = [*net.model.variables, *(v for c in student.all_constraints() for v in c.state())]
    assign(state, job.devices.share(values_of(state)))
    start = digest([values_of(state), recipe.steps])
    run, optimizer_state = traced_step(job, student, recipe)
    state += optimizer_state
    losses: list[float] = []
    place = 0.0  # In the schedule. It runs ahead of the steps taken where time is short.
    if (saved := job.devices.share(job.checkpoint.load(recipe.label))) and saved["start"] == start:
        assign(state, saved["state"])
        place, losses = saved["place"], saved["losses"].tolist()

    def save() -> float:
        progress = {"start": start, "place": place, "losses": np.array(losses)}
        job.checkpoint.save(recipe.label, {**progress, "state": values_of(state)})
        return time.perf_counter()

    batches = job.data.train.shuffled(settings.batch_size, settings.seed, len(losses))
    pace, saved_at, cooling = Pace(deadline), time.perf_counter(), False
    for step in job.console.track(range(len(losses), recipe.steps), recipe.label):
        if place >= recipe.steps:
            break
        advance(net, constraints, int(place), recipe.steps)
        inputs, labels = next(batches)
        if recipe.augmentation != Augmentation():
            inputs = [recipe.augmentation(inputs[0], generator(settings.seed, "augment", step))]
        numbers = (step + 1.0, _schedule(place, recipe.steps))
        losses.append(float(run(*map(tf.constant, (*numbers, *inputs, *labels)))))
        if not math.isfinite(losses[-1]):
            job.console.warn("Training diverged and was stopped. Try a lower --learning_rate.")
            break
        place += 1
        interrupted = job.clock.interrupted
        due = place >= recipe.steps or time.perf_counter() - saved_at > SAVE_SECONDS
        # After Ctrl-C the checkpoint stays at the last step of the whole schedule.
        if (due or interrupted) and not cooling:
            saved_at, cooling = save(), interrupted
        stride = pace.stride(recipe.steps - place + 1, interrupted)
        if (stride := job.devices.share(stride)) > 1:
            job.clock.shorten(recipe.label)
            place += stride - 1
    advance(net, constraints, recipe.steps, recipe.steps)
    project(net, constraints)
    return losses


def values_of(variables: Sequence[Any]) -> list[Array]:
    return [np.asarray(variable.numpy()) for variable in variables]


def assign(variables: Sequence[Any], values: Sequence[Array]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def project(net: Net, constraints: Constraints) -> None:
    for path, chain in constraints.items():
        net.weights[path].assign(projected(net.weights[path].numpy(), chain))


def advance(net: Net, constraints: Constraints, step: int, steps: int) -> None:
    for path, chain in constraints.items():
        for constraint in chain:
            constraint.advance(step, steps, net.weights[path])


def _schedule(step: float, steps: int) -> float:
    """A linear rise, then a linear fall to zero."""
    return min(
        (step + 1) / max(_WARM_UP * steps, 1), (steps - step) / ((1 - _WARM_UP) * steps), 1.0
    )


def _seed_random_layers(net: Net, seed: int) -> None:
    """Dropout draws from the run's seed, whatever state the model came with."""
    states = [v for v in net.model.variables if v.name == "seed_generator_state"]
    for index, state in enumerate(states):
        state.assign([generator(seed, "dropout", index).integers(2**31), 0])
