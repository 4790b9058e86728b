"""A training step is one graph, under constraints, with a teacher, on every device."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from kerf.core.constraint import Constraints, Mask, constrained
from kerf.core.devices import Devices
from kerf.data_sources.augment import Augmentation
from kerf.evaluation.job import Job
from kerf.nets.batch_statistics import without_updates
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.nets.speedups import sped_up
from kerf.nets.tree import hooked, overridden
from kerf.recovery.compressed import Compressed
from kerf.recovery.hints import HintLoss
from kerf.recovery.optimizer import Optimizer

_RELATIVE_RATE = 0.04
"""A kernel's peak step is this share of its root mean square, since kernels differ in scale."""
_VECTOR_RATE = 0.014
"""This is for biases and normalisation weights, which must move far to rebalance a pruned layer."""
_TEMPERATURE = 4.0  # This is the customary temperature for distilling a classifier.
_HINT_WEIGHT = 50.0
"""This fades with the rate: hints steer well early on, but later they crowd out the outputs."""
_LEAST_PENALTY = 0.5
"""Regularisers and `add_loss` share the labels' weight, and keep this much if the teacher leads."""
LABELS_LEAD = 0.15
"""With at most this share of the loss, the teacher sees only some samples of each batch."""
_TAUGHT = 4
"""It then sees one in this many, since its pass over all would be a quarter of a step's time."""
_EXTREME = 100.0
"""A batch with this many times the usual loss has an extreme sample, and counts as a usual one."""
_RANDOM = (layers.Dropout, layers.GaussianDropout, layers.GaussianNoise, layers.AlphaDropout)


@dataclass(frozen=True)
class Recipe:
    label: str
    steps: int
    batch_size: int
    rate: float | None
    """This is the peak learning rate. None gives each kernel one in proportion to its weights."""
    distill: float
    augmentation: Augmentation
    rate_factor: float = 1.0
    """This is a factor on the automatic rates."""


def traced_step(
    job: Job, student: Compressed, recipe: Recipe, devices: Devices
) -> tuple[Any, list[Any]]:
    """Return the step, which gives its loss, and the optimizer's state.

    The step takes its number, the rates' factor, the usual loss, the loss scale, and the batch's
    inputs, labels and sample weights. If the loss or a gradient is not finite, it changes no weight
    and gives NaN.
    """
    task, net = job.task, student.net
    weights, optimizer = _optimizer(job, student, recipe)
    distill = recipe.distill if task.labelled else 1.0
    example = next(job.data.train.shuffled(recipe.batch_size, 0))
    size = len(example.inputs[0])
    held = {id(net.weights[path]) for path in student.constraints}
    moving = [v for v in net.model.non_trainable_variables if id(v) not in held]
    norms = [x for x in net.layers.values() if isinstance(x, layers.BatchNormalization)]
    teacher, hinted = job.teacher, student.hints and distill
    hints = HintLoss(teacher, net, student.hints, example.inputs) if hinted else None
    every = _TAUGHT if distill <= LABELS_LEAD and size >= 2 * _TAUGHT * devices.replicas else 1
    regularised = [weight for weight in net.model.trainable_weights if weight.regularizer]

    def learn(
        factor: Any, scale: Any, batch: Sequence[Sequence[Any]]
    ) -> tuple[list[Any], list[Any]]:
        rows = devices.rows(size)
        batch = [[x[rows] for x in part] for part in batch] if devices.replicas > 1 else batch
        inputs, labels, sample_weights = batch
        # The same samples of the whole batch are taught, however many devices share it.
        taught = slice(-rows.start % every, rows.stop - rows.start, every)
        places, share = range(size)[taught], (rows.stop - rows.start) / size
        part = len(places) / len(range(0, size, every)) / share

        def pick(x: Any) -> Any:
            return x if every == 1 else tf.gather(x, list(places))

        targets = teacher([*map(pick, inputs)]) if distill else []
        with tf.GradientTape() as tape:
            values = [
                (net.weights[path], constrained(tf.convert_to_tensor(net.weights[path]), chain))
                for path, chain in student.constraints.items()
            ]
            with keras.StatelessScope(values, collect_losses=True) as scope:
                outputs = net(inputs, training=True)
                penalties = [*scope.losses, *(w.regularizer(w.value) for w in regularised)]
            counts, loss = task.weights(outputs, labels, sample_weights), 0.0
            if distill:
                given = ([*map(pick, outputs)], targets, [each.rows(taught) for each in counts])
                loss += part * distill * task.divergence(*given, _TEMPERATURE)
            if hints:
                loss += part * _HINT_WEIGHT * factor**2 * hints(pick)
            if distill < 1:
                loss += (1 - distill) * task.label_loss(labels, outputs, counts)
            if penalties:
                total = tf.add_n([tf.reduce_sum(tf.cast(x, tf.float32)) for x in penalties])
                loss += max(1 - distill, _LEAST_PENALTY) * total / task.loss_unit
            loss *= share
            scaled = loss * scale
        return [loss, *tape.gradient(scaled, weights)], list(map(scope.get_current_value, moving))

    def step(number: Any, factor: Any, usual: Any, scale: Any, *batch: Sequence[Any]) -> Any:
        (loss, *gradients), moved = devices.summed(partial(learn, factor, scale, batch))
        damping = tf.where(loss > _EXTREME * usual, usual / loss, 1.0) / scale
        gradients = [
            g if g is None else tf.convert_to_tensor(g) * tf.cast(damping, g.dtype)
            for g in gradients
        ]
        squares = sum(tf.cast(tf.nn.l2_loss(g), tf.float32) for g in gradients if g is not None)
        # An extreme sample can overflow BatchNorm's variance and leave the loss finite.
        moments = sum(tf.reduce_sum(tf.cast(x, tf.float32)) for x in moved if x is not None)
        sound = tf.math.is_finite(loss + squares + moments)
        updates = {id(v): x for v, x in zip(moving, moved, strict=True) if x is not None}
        updates |= _steadied(norms, updates)
        for variable in (each for each in moving if id(each) in updates):
            value = updates[id(variable)]
            taken = sound | (not value.dtype.is_floating)  # Random seeds move on regardless.
            variable.assign(tf.where(taken, value, variable.value))

        def update() -> Any:
            optimizer.apply(gradients, number, factor)
            apply_keras_constraints(net, student.constraints)
            return loss

        return tf.cond(sound, update, lambda: tf.constant(math.nan))

    specs = job.specs(example, size=len(example.inputs[0]))[:3]
    with ExitStack() as stack:
        for each in {id(net): net, id(teacher): teacher}.values():
            stack.enter_context(sped_up(each, job.precision))
        _prepare_layers(stack, net, norms, devices, size)
        stack.enter_context(hooked([*student.hooks(), *(hints.hooks if hints else ())]))
        scalars = [tf.TensorSpec(())] * 4
        function = tf.function(step, autograph=False).get_concrete_function(*scalars, *specs)
    return function, optimizer.state()


def apply_keras_constraints(net: Net, constraints: Constraints) -> None:
    """Apply the weights' own Keras constraints, such as NonNeg, as Keras's optimizers do."""
    for path, weight in net.weights.items():
        if weight.trainable and weight.constraint is not None:
            # What a mask hides must not count towards a norm.
            masks = [each for each in constraints.get(path, ()) if isinstance(each, Mask)]
            weight.assign(weight.constraint(constrained(tf.convert_to_tensor(weight), masks)))


def _steadied(norms: Sequence[Any], updates: Mapping[int, Any]) -> dict[int, Any]:
    """Shorten an update that would more than double a BatchNorm's moving variance.

    BatchNorm hides an extreme sample from the loss, and would remember it for a hundred steps.
    """
    found = {}
    for norm in (x for x in norms if x.built and id(x.moving_variance) in updates):
        before = tf.reduce_mean(norm.moving_variance.value) + norm.epsilon
        growth = tf.reduce_mean(updates[id(norm.moving_variance)]) - before
        share = before / tf.maximum(growth, before)
        for old in (norm.moving_mean, norm.moving_variance):
            found[id(old)] = (1 - share) * old.value + share * updates[id(old)]
    return found


def _prepare_layers(
    stack: ExitStack, net: Net, norms: Sequence[Any], devices: Devices, size: int
) -> None:
    # One that goes by its batch at inference too has no use for moving statistics.
    stack.enter_context(
        without_updates(s.operation for s in (net.graph.steps if net.graph else ()) if s.training)
    )
    # At the usual momentum of 0.99, BatchNorm would end a short run with stale statistics.
    stack.enter_context(overridden((x, "momentum", min(x.momentum, 0.9)) for x in norms))
    stack.enter_context(overridden((x, "synchronized", devices.replicas > 1) for x in norms))
    if devices.replicas > 1:
        random = (x for x in net.layers.values() if isinstance(x, _RANDOM))
        stack.enter_context(hooked((x, partial(_as_whole, devices, size)) for x in random))


def _as_whole(devices: Devices, size: int, call: Callable[..., Any], x: Any, **options: Any) -> Any:
    """Each sample gets the random draws that it would get in the whole batch on one device."""
    rows = devices.rows(size)
    if x.shape[0] != rows.stop - rows.start:
        return call(x, **options)
    padding = [(rows.start, size - rows.stop), *[(0, 0)] * (len(x.shape) - 1)]
    return call(tf.pad(x, padding), **options)[rows]


def _optimizer(job: Job, student: Compressed, recipe: Recipe) -> tuple[list[Any], Optimizer]:
    net = student.net
    kernels = {id(kernel.variable): kernel for kernel in find_kernels(net)[0]}
    weights, rates, orthogonal, scales = [], [], {}, {}
    for index, weight in enumerate(net.model.trainable_weights):
        rate = _VECTOR_RATE
        if kernel := kernels.get(id(weight)):
            values = weight.numpy()
            for constraint in student.constraints.get(kernel.path, ()):
                if (scale := constraint.relative_scales()) is not None:
                    scales[index] = scale.reshape(values.shape)
                    values = values / scales[index]
            rate = _RELATIVE_RATE * math.sqrt(
                np.square(values).sum() / max(np.count_nonzero(values), 1)
            )
            # Muon costs about 20 * side FLOPs a weight, and the step itself 6 for each use.
            uses = job.profile.positions.get(kernel.path, 0) * recipe.batch_size
            side = min(weight.shape[-1], kernel.size // weight.shape[-1])
            orthogonal[index] = (
                kernel.kind in ("convolution", "dense")
                and side >= 8
                and (10 * side <= uses or kernel.size * side < 5_000_000)
            )
        weights.append(weight.value)
        rates.append(recipe.rate or rate * recipe.rate_factor)
    fixed = [c for p, cs in student.constraints.items() for c in cs if not net.weights[p].trainable]
    for constraint in (each for each in student.all_constraints() if each not in fixed):
        learned = [variable for variable in constraint.state() if variable.trainable]
        weights += learned
        rates += [constraint.rate] * len(learned)
    return weights, Optimizer(weights, rates, orthogonal, scales)
