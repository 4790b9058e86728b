"""A layer's code reads the size of a free axis, which a symbolic tensor knows only as None.

Keras's graphs hold no sizes, so each use of one is rewritten as operations on tensors.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import keras
from keras import ops


@dataclass(frozen=True, eq=False)
class Size:
    """This stands for the size of one free axis of a symbolic tensor."""

    tensor: Any
    axis: int

    def zeros(self, dtype: str) -> Any:
        """Return a vector of this many zeros."""
        axes = range(len(self.tensor.shape))
        line = self.tensor[tuple(slice(None) if axis == self.axis else 0 for axis in axes)]
        return ops.zeros_like(line, dtype)


def with_free_axes(origin: Callable[[Any, int], Any]) -> AbstractContextManager[Any]:
    """Let `keras.ops` give and take `Size`s. `origin` finds the tensor to read an axis from."""
    stock = {
        name: getattr(ops, name) for name in ("shape", "arange", "broadcast_to", "reshape", "tile")
    }

    def shape(x: Any) -> Any:
        if not isinstance(x, keras.KerasTensor):
            return stock["shape"](x)
        return tuple(Size(origin(x, i), i) if n is None else n for i, n in enumerate(x.shape))

    def arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Any:
        if isinstance(start, Size) and stop is None:
            start, stop = 0, start
        if not isinstance(stop, Size):
            return stock["arange"](start, stop, step or 1, dtype)
        if start != 0 or step not in (None, 1):
            raise TypeError("Only a range from 0 can end at a free size.")
        return ops.cast(ops.cumsum(stop.zeros("int32") + 1, axis=0) - 1, dtype or "int32")

    def or_stock(name: str, ours: Callable[[Any, Sequence[Any]], Any]) -> Callable[..., Any]:
        def function(x: Any, *args: Any, **kwargs: Any) -> Any:
            sizes = keras.tree.flatten([args, kwargs])
            has_free = any(isinstance(size, Size) for size in sizes)
            return ours(x, sizes) if has_free else stock[name](x, *args, **kwargs)

        return function

    return mock.patch.multiple(
        ops,
        shape=shape,
        arange=arange,
        broadcast_to=or_stock("broadcast_to", _broadcast),
        reshape=or_stock("reshape", _reshaped),
        tile=or_stock("tile", _tiled),
    )


def _broadcast(x: Any, sizes: Sequence[Any]) -> Any:
    """Broadcast by adding zeros along each axis that is missing."""
    dtype = keras.backend.standardize_dtype(x.dtype)
    join = ops.logical_or if dtype == "bool" else ops.add
    for axis in range(-len(sizes), 0):
        size = sizes[axis]
        if size != 1 and (-axis > len(x.shape) or x.shape[axis] == 1):
            zeros = size.zeros(dtype) if isinstance(size, Size) else ops.zeros((size,), dtype)
            x = join(x, zeros[(slice(None), *[None] * (-axis - 1))])
    return x


def _tiled(x: Any, repeats: Sequence[Any]) -> Any:
    """A weight that is tiled for the batch has already become a tensor with a row per sample."""
    if x.shape[0] is not None or any(count != 1 for count in repeats[1:]):
        raise TypeError("Only a weight can be tiled to a free size.")
    return x


def _reshaped(x: Any, sizes: Sequence[Any]) -> Any:
    """A reshape may leave one size to be inferred, and the Reshape layer the batch's too."""
    fixed = [size for size in sizes if not isinstance(size, Size)]
    if -1 in fixed and len(sizes) - len(fixed) == x.shape.count(None):
        rest = math.prod(filter(None, x.shape)) // -math.prod(fixed)
        sizes = [rest if size == -1 else size for size in sizes]
    known = tuple(-1 if isinstance(size, Size) else size for size in sizes)
    if isinstance(sizes[0], Size) and sizes[0].axis == 0 and x.shape[0] is None:
        return keras.layers.Reshape(known[1:])(x)
    return ops.reshape(x, known)
