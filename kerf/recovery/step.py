"""A training step is one graph, under constraints, with a teacher, on every device."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from kerf.core.devices import Devices
from kerf.data_sources.augment import Augmentation
from kerf.evaluation.job import Job
from kerf.nets.net import Net
from kerf.nets.speedups import at_precision, sped_up
from kerf.nets.tree import hooked, overridden
from kerf.recovery.hints import Hint, HintLoss
from kerf.recovery.prepared import PreparedModel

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
    distill: float
    augmentation: Augmentation
    hints: Mapping[str, Hint] = field(default_factory=dict)


def traced_step(job: Job, prepared: PreparedModel, recipe: Recipe, devices: Devices) -> Any:
    """Return the step of a compiled model, which gives its loss.

    The step takes the usual loss, the loss scale, and the batch's inputs, labels and sample
    weights. If the loss or a gradient is not finite, it changes no weight and gives NaN.
    """
    task, optimizer, weights = job.task, prepared.optimizer, prepared.trainable_weights
    net, student = job.net.with_model(prepared.model), job.net.with_model(prepared)
    distill = recipe.distill if task.labelled else 1.0
    example = next(job.data.train.shuffled(recipe.batch_size, 0))
    size = len(example.inputs[0])
    # A BatchNorm that goes by its batch at inference too has no use for moving statistics.
    wired = (step.operation for step in (net.graph.steps if net.graph else ()) if step.training)
    idle = {id(x) for layer in wired for x in layer.weights if x.name.startswith("moving_")}
    moving = [variable for variable in prepared.variables if id(variable) not in idle]
    norms = [x for x in net.layers.values() if isinstance(x, layers.BatchNormalization)]
    teacher, hinted = job.teacher, recipe.hints and distill
    hints = HintLoss(teacher, net, recipe.hints, example.inputs) if hinted else None
    every = _TAUGHT if distill <= LABELS_LEAD and size >= 2 * _TAUGHT * devices.replicas else 1
    regularised = [weight for weight in net.model.trainable_weights if weight.regularizer]

    def learn(scale: Any, batch: Sequence[Sequence[Any]]) -> tuple[list[Any], list[Any]]:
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
            with keras.StatelessScope(collect_losses=True) as scope:
                outputs = student(inputs, training=True)
                factor = optimizer.share()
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
        gradients = tape.gradient(scaled, [weight.value for weight in weights])
        return [loss, *gradients], list(map(scope.get_current_value, moving))

    def step(usual: Any, scale: Any, *batch: Sequence[Any]) -> Any:
        (loss, *gradients), moved = devices.summed(partial(learn, scale, batch))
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
            taken = sound | value.dtype.is_integer  # Random seeds move on regardless.
            variable.assign(tf.where(taken, value, variable.value))

        def update() -> Any:
            taught = ((g, w) for g, w in zip(gradients, weights, strict=True) if g is not None)
            optimizer.apply_gradients(taught)
            return loss

        return tf.cond(sound, update, lambda: tf.constant(math.nan))

    specs = job.specs(example, size=len(example.inputs[0]))[:3]
    with ExitStack() as stack:
        stack.enter_context(at_precision(net, job.precision))
        stack.enter_context(sped_up(teacher, job.precision) if distill else nullcontext())
        _prepare_layers(stack, net, norms, devices, size)
        stack.enter_context(hooked(hints.hooks if hints else ()))
        scalars = [tf.TensorSpec(())] * 2
        return tf.function(step, autograph=False).get_concrete_function(*scalars, *specs)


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
