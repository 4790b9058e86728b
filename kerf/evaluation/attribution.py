"""One backward pass shares the error at a model's outputs out among the tensors where it enters.

Where another form of the model has y' for a tensor, the error that enters is d = y' - f(x'), with f
the original's layer and x' that form's own inputs to it. The gradient g of the divergence is taken
with a part of every d added. The products <g, d> then add up to the divergence, as far as that is
quadratic, and an error that a later layer makes up for counts for less.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerf.evaluation.head import Kind
from kerf.evaluation.task import Task
from kerf.evaluation.weighting import Weights
from kerf.nets.internals import with_mask_of
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.nets.tree import layers_by_path
from kerf.utils.arrays import Array

_QUADRATIC = 0.1
"""Up to about this divergence, the errors of the layers don't drown each other."""
_SQUASHES = {Kind.PROBABILITIES: tf.nn.softmax, Kind.BINARY_PROBABILITIES: tf.sigmoid}

Form = Mapping[int, Callable[[Array], Array]]
"""For some tensors of the graph, it turns what the original's layer gives into its own values."""


def run_changed(net: Net, inputs: Sequence[Array], change: Callable[[int, Any], Any]) -> list[Any]:
    """Run the graph with `change(number, tensor)` in the place of each tensor of floats."""
    assert net.graph is not None
    values: dict[int, Any] = {}

    def keep(numbers: Sequence[int], tensors: Sequence[Any]) -> None:
        for number, x in zip(numbers, tensors, strict=True):
            is_float = isinstance(x, tf.Tensor) and x.dtype.is_floating
            values[number] = with_mask_of(x, change(number, x)) if is_float else x

    keep(net.graph.inputs, [*map(tf.convert_to_tensor, inputs)])
    for step in net.graph.steps:
        keep(step.outputs, step.run(values))
    return [values[number] for number in net.graph.outputs]


def error_shares(task: Task, net: Net, inputs: Sequence[Array], forms: Iterator[Form]) -> Array:
    """Return a row for each form, with its tensors' parts, in order, in the first's divergence.

    A form is as large as the activations, so one is held at a time.
    """
    assert net.graph is not None
    # An error in a probability counts as one in its logit, or a part of it could pass 0 or 1.
    heads = {
        n: x for n, x in zip(net.graph.outputs, task.heads, strict=True) if x.kind in _SQUASHES
    }

    def run_as(form: Form, take: Callable[[int, Any], None]) -> list[Any]:
        """Hand over the error that enters at each of the form's tensors."""

        def replaced(number: int, tensor: Any) -> Any:
            if number not in form:
                return tensor
            own = tf.cast(form[number](tensor.numpy()), tensor.dtype)
            scores = heads[number].scores if number in heads else tf.identity
            take(number, tf.where(tf.math.is_finite(tensor), scores(own) - scores(tensor), 0))
            return own

        return run_changed(net, inputs, replaced)

    def moved(number: int, tensor: Any) -> Any:
        if number in errors and (head := heads.get(number)):
            return _SQUASHES[head.kind](head.scores(tensor) + part * errors[number])
        return tensor + part * errors[number] if number in errors else tensor

    def divergence(outputs: Sequence[Any]) -> Any:
        return task.divergence(outputs, teacher, [Weights()] * len(outputs))

    teacher, errors = net.predict(inputs), dict[int, Any]()
    whole = float(divergence(run_as(next(forms), errors.__setitem__)))
    part = min(1.0, (_QUADRATIC / max(whole, 1e-12)) ** 0.5) / 2
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(errors)
        loss = divergence(run_changed(net, inputs, moved))
    slopes = tape.gradient(loss, errors, unconnected_gradients="zero")
    rows = [{n: tf.reduce_sum(slopes[n] * errors.pop(n)) for n in slopes}]
    for form in forms:
        rows.append({})
        run_as(form, lambda n, error: rows[-1].update({n: tf.reduce_sum(slopes[n] * error)}))
    return np.array([[row[n] for n in sorted(slopes)] for row in rows], np.float64) / (2 * part**2)


def layers_of(net: Net) -> dict[int, str]:
    """Give each tensor the path of the last layer with a kernel before it, or else of the first."""
    assert net.graph is not None
    owners = {id(net.layers[kernel.layer_path]) for kernel in find_kernels(net)[0]}
    found, order = dict[int, str](), dict[str, int]()
    for step in net.graph.steps:
        is_layer = isinstance(step.operation, keras.Layer)
        if is_layer and owners.intersection(map(id, layers_by_path(step.operation).values())):
            order[step.path] = len(order)
        before = [found[x] for x in step.inputs if x in found] + [step.path] * (step.path in order)
        found |= dict.fromkeys(step.outputs, max(before, key=order.__getitem__)) if before else {}
    for step in reversed(net.graph.steps):
        owner = next((found[x] for x in step.outputs if x in found), step.path)
        found = dict.fromkeys((*step.inputs, *step.outputs), owner) | found
    return found
