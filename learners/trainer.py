"""The training loop, under constraints and with the original model as a teacher."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerf.core.constraint import Constraints, constrained, projected
from kerf.core.data import Batch
from kerf.data_sources.augment import Augmentation
from kerf.learners.base import Compressed
from kerf.learners.job import Job
from kerf.learners.optimizer import Optimizer
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.nets.speedups import sped_up
from kerf.nets.tree import hooked
from kerf.utils.arrays import generator

_RELATIVE_RATE = 0.04
"""A kernel's peak step, as a share of the root mean square of its weights."""
_VECTOR_RATE = 0.014
"""For biases and normalisation weights, which must move far to rebalance a pruned layer."""
_TEMPERATURE = 4.0
_WARM_UP = 0.05


@dataclass(frozen=True)
class Recipe:
    label: str
    steps: int
    rate: float | None
    """The peak learning rate. None gives each kernel one in proportion to its weights."""
    distill: float
    augmentation: Augmentation
    boldness: float = 1.0
    """A factor on the automatic rates."""


def train(job: Job, student: Compressed, recipe: Recipe) -> list[float]:
    """Train the net in place, project it onto its constraints, and return each step's loss."""
    settings, net, constraints = job.settings, student.net, student.constraints
    _seed_random_layers(net, settings.seed)
    batches = job.data.train.shuffled(settings.batch_size, settings.seed)
    run: Callable[..., Any] | None = None
    losses = []
    for step in job.console.track(range(recipe.steps), recipe.label):
        _advance(net, constraints, step, recipe.steps)
        batch = next(batches)
        if recipe.augmentation != Augmentation():
            rng = generator(settings.seed, "augment", step)
            batch = batch._replace(inputs=[recipe.augmentation(batch.inputs[0], rng)])
        run = run or _traced_step(job, student, recipe, batch)
        factor = _schedule(step, recipe.steps)
        tensors = [tf.constant(array) for array in (*batch.inputs, *batch.labels)]
        losses.append(float(run(tf.constant(step + 1.0), tf.constant(factor), *tensors)))
        if not math.isfinite(losses[-1]):
            job.console.warn("Training diverged and was stopped. Try a lower --learning_rate.")
            break
    _advance(net, constraints, recipe.steps, recipe.steps)
    project(net, constraints)
    return losses


def project(net: Net, constraints: Constraints) -> None:
    for path, chain in constraints.items():
        net.weights[path].assign(projected(net.weights[path].numpy(), chain))


def _advance(net: Net, constraints: Constraints, step: int, steps: int) -> None:
    for path, chain in constraints.items():
        for constraint in chain:
            constraint.advance(step, steps, net.weights[path])


def _schedule(step: int, steps: int) -> float:
    """A linear rise, then a linear fall to zero."""
    return min(
        (step + 1) / max(_WARM_UP * steps, 1), (steps - step) / ((1 - _WARM_UP) * steps), 1.0
    )


def _seed_random_layers(net: Net, seed: int) -> None:
    """Dropout draws from the run's seed, whatever state the model came with."""
    states = [v for v in net.model.variables if v.name == "seed_generator_state"]
    for index, state in enumerate(states):
        state.assign([generator(seed, "dropout", index).integers(2**31), 0])


@contextmanager
def _quick_statistics(net: Net) -> Iterator[None]:
    """At the usual momentum of 0.99, BatchNorm would end a short run with stale statistics."""
    norms = [x for x in net.layers.values() if isinstance(x, keras.layers.BatchNormalization)]
    momenta = [norm.momentum for norm in norms]
    try:
        for norm in norms:
            norm.momentum = min(norm.momentum, 0.9)
        yield
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum


def _optimizer(job: Job, student: Compressed, recipe: Recipe) -> tuple[list[Any], Optimizer]:
    net = student.net
    kernels = {id(kernel.variable): kernel for kernel in find_kernels(net)[0]}
    weights, rates, orthogonal, scales = [], [], {}, {}
    for index, weight in enumerate(net.model.trainable_weights):
        rate = _VECTOR_RATE
        if kernel := kernels.get(id(weight)):
            values = weight.numpy()
            for constraint in student.constraints.get(kernel.path, ()):
                if (scale := constraint.scale()) is not None:
                    scales[index] = scale.reshape(values.shape)
                    values = values / scales[index]
            rate = _RELATIVE_RATE * math.sqrt(
                np.square(values).sum() / max(np.count_nonzero(values), 1)
            )
            # Muon costs about 20 * side FLOPs a weight, and the step itself 6 for each use.
            uses = job.profile.positions.get(kernel.path, 0) * job.settings.batch_size
            side = min(weight.shape[-1], kernel.size // weight.shape[-1])
            orthogonal[index] = (
                kernel.kind in ("convolution", "dense")
                and side >= 8
                and (10 * side <= uses or kernel.size * side < 5_000_000)
            )
        weights.append(weight.value)
        rates.append(recipe.rate or rate * recipe.boldness)
    fixed = [c for p, c in student.constraints.items() if not net.weights[p].trainable]
    for constraint in student.all_constraints():
        if any(constraint in chain for chain in fixed):
            continue
        learned = [variable for variable in constraint.state() if variable.trainable]
        weights += learned
        rates += [constraint.rate] * len(learned)
    return weights, Optimizer(weights, rates, orthogonal, scales)


def _traced_step(job: Job, student: Compressed, recipe: Recipe, example: Batch) -> Any:
    task, net, constraints = job.task, student.net, student.constraints
    weights, optimizer = _optimizer(job, student, recipe)
    distill = recipe.distill if task.labelled else 1.0
    count = len(example.inputs)

    def step(number: Any, factor: Any, *tensors: Any) -> Any:
        inputs, labels = tensors[:count], tensors[count:]
        originals = job.net(inputs) if distill else []
        with tf.GradientTape() as tape:
            values = [
                (net.weights[path], constrained(tf.convert_to_tensor(net.weights[path]), chain))
                for path, chain in constraints.items()
            ]
            with keras.StatelessScope(values) as scope:
                outputs = net(inputs, training=True)
            loss = distill * task.divergence(outputs, originals, _TEMPERATURE) if distill else 0.0
            if distill < 1:
                loss += (1 - distill) * task.label_loss(labels, outputs)
        gradients = tape.gradient(loss, weights)
        held = {id(variable) for variable, _ in values}
        for variable in net.model.non_trainable_variables:
            value = scope.get_current_value(variable)
            if value is not None and id(variable) not in held:
                variable.assign(value)
        optimizer.apply(gradients, number, factor)
        return loss

    specs = [
        tf.TensorSpec(array.shape, array.dtype) for array in (*example.inputs, *example.labels)
    ]
    with ExitStack() as stack:
        for each in {id(net): net, id(job.net): job.net}.values():
            stack.enter_context(sped_up(each, job.bfloat16))
        stack.enter_context(_quick_statistics(net))
        stack.enter_context(hooked(student.hooks()))
        scalar = tf.TensorSpec(())
        return tf.function(step, autograph=False).get_concrete_function(scalar, scalar, *specs)
