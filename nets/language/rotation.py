"""A kernel's inputs and its weights are turned by one Hadamard matrix, which changes no answer.

Each large value is then spread over a block, so both round far better (QuaRot; Ashkboos et al.,
2024). The matrix is its own inverse.
"""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy.linalg import hadamard

from kerf.nets.kernels import Kernel, find_kernels, is_reversible
from kerf.nets.net import Net
from kerf.nets.rewrite import Edit, copy_layer
from kerf.utils.arrays import Array

_BLOCK = 64
"""Turning an input takes this many multiplications, and its kernel takes one for each output."""


def block_for(inputs: int) -> Array:
    size = math.gcd(inputs, _BLOCK)
    return (hadamard(size) / size**0.5).astype(np.float32)


@keras.saving.register_keras_serializable("kerf")
class Rotation(keras.layers.Layer):
    """It turns each token's values, a block at a time."""

    def compute_output_spec(self, x: Any) -> Any:
        return keras.KerasTensor(x.shape, x.dtype)

    def call(self, x: Any) -> Any:
        block = tf.constant(block_for(math.prod(x.shape[2:])), x.dtype)
        turned = tf.reshape(tf.reshape(x, (-1, block.shape[0])) @ block, tf.shape(x))
        return tf.ensure_shape(turned, x.shape)


def rotated(net: Net, paths: Collection[str]) -> Net:
    """Return a copy in which each layer is turned whose kernels are all among these."""
    kernels, made, edits = find_kernels(net)[0], dict[int, Any](), {}

    def turned(x: Any, name: str) -> Any:
        if id(x) not in made:  # Layers with the same input share its rotation.
            made[id(x)] = Rotation(name=name)(x)
        return made[id(x)]

    def call(layer: Any, x: Any, **kwargs: Any) -> Any:
        if is_reversible(layer) and not kwargs.get("reverse"):
            return Rotation(name=f"{layer.name}..rows_rotation")(layer(x, **kwargs))
        return layer(turned(x, f"{layer.name}..rotation"), **kwargs)

    kept = {kernel.layer_path for kernel in kernels if kernel.path not in paths}
    for path in {kernel.layer_path for kernel in kernels if kernel.source is not None} - kept:
        edits[id(net.layers[path])] = Edit(call=partial(call, copy_layer(net.layers[path], {})))
    net = net.copy(edits)
    for kernel in _behind_rotations(net):
        kernel.variable.assign(_turned(kernel))
    return net


def weights_turned_back(net: Net) -> dict[str, Array]:
    """Return the weights that do the same without the net's rotations, for those that differ."""
    return {kernel.path: _turned(kernel) for kernel in _behind_rotations(net)}


def _behind_rotations(net: Net) -> list[Kernel]:
    steps, readers = (net.graph.steps, net.graph.readers) if net.graph else ([], {})
    made = (step.outputs[0] for step in steps if isinstance(step.operation, Rotation))
    paths = {reader.path for tensor in made for reader in readers[tensor]}
    return (
        [kernel for kernel in find_kernels(net)[0] if kernel.layer_path in paths] if paths else []
    )


def _turned(kernel: Kernel) -> Array:
    _, inputs, outputs = kernel.layout.shape
    block = block_for(inputs)
    matrix = block @ kernel.matrix().reshape(-1, len(block), outputs)
    return kernel.from_matrix(matrix.reshape(kernel.layout.shape))
