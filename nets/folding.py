"""Each BatchNorm is folded into the kernel before it, wherever the function stays the same."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from keras import layers

from kerf.core.quantized import Integers
from kerf.nets.graph import Step
from kerf.nets.kernels import CONVOLUTIONS, Kernel, find_kernels, is_stock
from kerf.nets.linear import following_norm, linear_step, norm_gain
from kerf.nets.net import Net
from kerf.nets.rewrite import Edit
from kerf.nets.tree import hooked, join
from kerf.utils.arrays import Array


class _Fold(NamedTuple):
    """With gain = gamma / sqrt(variance + epsilon): W' = W gain, b' = (b - mean) gain + beta."""

    kernel: Kernel
    norm: Step

    def gains(self) -> Array:
        """Return the gain of each weight, in the kernel's shape."""
        layout = self.kernel.layout
        gain = norm_gain(self.norm.operation).reshape(layout.shape[0], 1, -1)
        return self.kernel.from_matrix(np.broadcast_to(gain, layout.shape))

    def weight(self) -> Array:
        return self.kernel.variable.numpy() * self.gains()

    def bias(self) -> Array:
        bias = self.kernel.bias
        return _shift(self.norm.operation, 0 if bias is None else bias.numpy())

    @property
    def is_constrained(self) -> bool:
        """A Keras constraint on the layer's weights would mean something else after the fold."""
        return bool(self.kernel.variable.constraint or self.kernel.source.bias_constraint)


def fold_batch_norms(net: Net, paths: set[str]) -> tuple[Net, list[str]]:
    """Return the net with the norms behind these kernels folded in, and the paths of those norms.

    The net is a copy unless there was nothing to fold.
    """
    folds = [f for f in _folds(net) if f.kernel.path in paths and not f.is_constrained]
    return _folded(net, folds), [fold.norm.path for fold in folds]


def folded_for_inference(
    net: Net, integers: Mapping[str, Integers]
) -> tuple[Net, dict[str, Integers]]:
    """Fold all that can be, in a net that is never trained. Integers stay, and get new scales."""
    folds, forms = list(_folds(net)), dict(integers)
    for fold in (fold for fold in folds if fold.kernel.path in forms):
        forms[fold.kernel.path] = _rescaled(forms[fold.kernel.path], fold.gains())
    return _folded(net, folds), forms


def norms_as_constants(net: Net) -> AbstractContextManager[None]:
    """Trace each BatchNorm that is left as a product and a sum, with factors worked out before."""

    def affine(
        gain: Any, shift: Any, call: Callable[..., Any], x: Any, *args: Any, **kw: Any
    ) -> Any:
        if args or kw.get("training") or not isinstance(x, tf.Tensor):
            return call(x, *args, **kw)
        return tf.cast(tf.cast(x, gain.dtype) * gain + shift, x.dtype)

    hooks = []
    for norm in net.layers.values():
        if is_stock(norm, layers.BatchNormalization) and norm.built and _is_float32(norm):
            shape = [-1] + [1] * (norm.input_spec.ndim - 1 - norm.axis % norm.input_spec.ndim)
            factors = (norm_gain(norm), _shift(norm, 0))
            variables = (tf.Variable(x.reshape(shape), trainable=False) for x in factors)
            hooks.append((norm, partial(affine, *variables)))
    return hooked(hooks)


def has_own_convolution(layer: Any) -> bool:
    """Tell whether a subclass changes the kernel on its way, as weight standardization does."""
    stock = (kind.convolution_op for kind in CONVOLUTIONS if isinstance(layer, kind))
    return any(type(layer).convolution_op is not own for own in stock)


def _folds(net: Net) -> Iterator[_Fold]:
    for kernel in find_kernels(net)[0]:
        step = linear_step(net, kernel)
        after = following_norm(net, step) if step else None
        if step is None or after is None or net.graph is None:
            continue
        # An output is named after its layer, and a nested model can't be left empty.
        siblings = step.path.rpartition("/")[0] == after.path.rpartition("/")[0]
        if after.outputs[0] in net.graph.outputs or not siblings:
            continue
        if _is_float32(kernel.source, after.operation) and not has_own_convolution(kernel.source):
            yield _Fold(kernel, after)


def _folded(net: Net, folds: list[_Fold]) -> Net:
    edits, weights = {}, {}
    for fold in folds:
        weights[fold.kernel.path] = fold.weight()
        weights[join(fold.kernel.layer_path, "bias")] = fold.bias()
        edits[id(fold.kernel.source)] = Edit({"use_bias": True})
        edits[id(fold.norm.operation)] = Edit(call=_unchanged)
    return net.copy(edits, weights) if folds else net


def _shift(norm: Any, bias: Any) -> Array:
    shifted = (bias - norm.moving_mean.numpy()) * norm_gain(norm)
    return (shifted + (norm.beta.numpy() if norm.center else 0)).astype(np.float32)


def _rescaled(form: Integers, gains: Array) -> Integers:
    """Multiply the scales by the gains, in whichever of their two shapes needs fewer scales."""
    each = np.broadcast_to(form.scales, form.values.shape).reshape(gains.shape) * gains
    forms = []
    for shape in (form.values.shape, gains.shape):
        scales = each.reshape(shape)
        for axis in range(len(shape)):
            if (scales == (first := scales.take([0], axis))).all():
                scales = first
        forms.append(Integers(form.values.reshape(shape), scales.astype(np.float32)))
    return min(forms, key=lambda found: found.scales.size)


def _is_float32(*owners: Any) -> bool:
    return all(layer.variable_dtype == "float32" for layer in owners)


def _unchanged(inputs: Any, *_: Any, **__: Any) -> Any:
    return inputs
