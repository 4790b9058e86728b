"""A training step is one graph, under constraints, with a teacher, on every device."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from kerf.core.constraint import constrained
from kerf.core.devices import Devices
from kerf.data_sources.augment import Augmentation
from kerf.evaluation.subject import Subject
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
_LOSS_SCALE = 1024.0
"""It keeps small gradients within float16's range."""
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
    subject: Subject, student: Compressed, recipe: Recipe, devices: Devices
) -> tuple[Any, list[Any]]:
    """Return a function of the step's number, the rates' factor and a batch, with its state."""
    task, net = subject.task, student.net
    weights, optimizer = _optimizer(subject, student, recipe)
    distill = recipe.distill if task.labelled else 1.0
    example = next(subject.data.train.shuffled(recipe.batch_size, 0))
    count, size = len(example.inputs), len(example.inputs[0])
    scale = _LOSS_SCALE if subject.precision == "float16" else 1.0
    held = {id(net.weights[path]) for path in student.constraints}
    moving = [v for v in net.model.non_trainable_variables if id(v) not in held]
    teacher, hinted = subject.teacher, student.hints and distill
    hints = HintLoss(teacher, net, student.hints, example.inputs) if hinted else None

    def learn(factor: Any, tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        rows = devices.rows(size)
        tensors = [tensor[rows] for tensor in tensors] if devices.replicas > 1 else tensors
        inputs, labels = tensors[:count], tensors[count:]
        targets = teacher(inputs) if distill else []
        with tf.GradientTape() as tape:
            values = [
                (net.weights[path], constrained(tf.convert_to_tensor(net.weights[path]), chain))
                for path, chain in student.constraints.items()
            ]
            with keras.StatelessScope(values) as scope:
                outputs = net(inputs, training=True)
            loss = distill * task.divergence(outputs, targets, _TEMPERATURE) if distill else 0.0
            if hints:
                loss += _HINT_WEIGHT * factor**2 * hints()
            if distill < 1:
                loss += (1 - distill) * task.label_loss(labels, outputs)
            loss *= scale * (rows.stop - rows.start) / size
        return [loss, *tape.gradient(loss, weights)], list(map(scope.get_current_value, moving))

    def step(number: Any, factor: Any, *tensors: Any) -> Any:
        (loss, *gradients), moved = devices.summed(partial(learn, factor, tensors))
        for variable, value in zip(moving, moved, strict=True):
            if value is not None:
                variable.assign(value)
        if scale != 1:
            gradients = [None if g is None else _unscaled(g) for g in gradients]
        optimizer.apply(gradients, number, factor)
        return loss / scale

    specs = [tf.TensorSpec(x.shape, x.dtype) for x in (*example.inputs, *example.labels)]
    with ExitStack() as stack:
        for each in {id(net): net, id(teacher): teacher}.values():
            stack.enter_context(sped_up(each, subject.precision))
        _prepare_layers(stack, net, devices, size)
        stack.enter_context(hooked([*student.hooks(), *(hints.hooks if hints else ())]))
        scalar = tf.TensorSpec(())
        function = tf.function(step, autograph=False).get_concrete_function(scalar, scalar, *specs)
    return function, optimizer.state()


def _unscaled(gradient: Any) -> Any:
    gradient = tf.convert_to_tensor(gradient)
    return tf.where(tf.math.is_finite(gradient), gradient / _LOSS_SCALE, tf.zeros_like(gradient))


def _prepare_layers(stack: ExitStack, net: Net, devices: Devices, size: int) -> None:
    norms = [x for x in net.layers.values() if isinstance(x, layers.BatchNormalization)]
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


def _optimizer(
    subject: Subject, student: Compressed, recipe: Recipe
) -> tuple[list[Any], Optimizer]:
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
            uses = subject.profile.positions.get(kernel.path, 0) * recipe.batch_size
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
