"""This module has the rules for operations that move values about."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import keras
import numpy as np

from kerf.nets.channels.trace import Channels, Kept, Rule, Site, UnsupportedError, count
from kerf.nets.rewrite import Edit
from kerf.utils.arrays import Array


def concatenate(site: Site) -> Channels | None:
    parts = [site.position(tensor) for tensor in site.args[0]] if site.args else []
    if not parts or site.op.axis is None:
        raise UnsupportedError("Kerf can't read its arguments")
    axes = [found.axis for index in parts if (found := site.peek(index))]
    if not axes:
        return None
    joined = site.op.axis % len(site.output_shape)
    axis = joined if joined in axes else axes[0]
    numbers = [site.along(axis, index) for index in parts]
    if axis == joined:
        return Channels(axis, np.concatenate(numbers))
    site.trace.tie(numbers[0], np.stack(numbers))
    return Channels(axis, numbers[0])


def split(site: Site) -> list[Channels | None] | None:
    found, outputs = site.take(), site.step.node.outputs
    if found is None:
        return None
    axis, numbers = found.axis, found.numbers
    if site.op.axis % len(site.output_shape) != axis:
        return [found] * len(outputs)
    edges = np.cumsum([0, *(tensor.shape[axis] for tensor in outputs)])

    def edit(kept: Kept) -> Edit:
        places = [count(kept, numbers[:edge]) for edge in edges[1:-1]]
        return Edit(call=lambda x: keras.ops.split(x, places, axis))

    site.edit(edit)
    return [Channels(axis, numbers[start:end]) for start, end in pairwise(edges)]


def get_item(site: Site) -> Channels | None:
    found = site.take()
    if found is None:
        return None
    key = site.args[1] if len(site.args) > 1 else site.kwargs["key"]
    key = list(key) if isinstance(key, tuple) else [key]
    if not all(part is None or part is ... or isinstance(part, int | slice) for part in key):
        raise UnsupportedError("it indexes with an array")
    named = sum(isinstance(part, int | slice) for part in key)
    gap = key.index(...) if ... in key else len(key)
    key[gap : gap + 1] = [slice(None)] * (len(site.shape()) - named)
    place = [index for index, part in enumerate(key) if part is not None][found.axis]
    numbers, part = found.numbers, key[place]
    if not isinstance(part, slice) or part.step not in (None, 1):
        raise UnsupportedError("it picks channels one by one")
    start, stop, _ = part.indices(len(numbers))

    def edit(kept: Kept) -> Edit:
        narrowed = slice(count(kept, numbers[:start]), count(kept, numbers[:stop]))
        new = (*key[:place], narrowed, *key[place + 1 :])
        return Edit(call=lambda x, *_, **__: x[new])

    site.edit(edit)
    return Channels(sum(not isinstance(p, int) for p in key[:place]), numbers[start:stop])


def _reshaped(site: Site, order: Sequence[int] | None = None) -> Channels | None:
    """Follow the channels through a reshape, after the axes were put in this order."""
    found, before, after = site.take(), site.shape(), site.output_shape
    if found is None or len(found.numbers) == 1:
        site.taken.clear()
        return None
    axis = found.axis
    if order is not None:
        before, axis = tuple(before[i] for i in order), list(order).index(axis)
    if axis == len(before) - 1 and before[-1] == after[-1]:
        return Channels(len(after) - 1, found.numbers)
    if before[: axis + 1] == after[: axis + 1]:
        return Channels(axis, found.numbers)
    if None in (*before[1:], *after[1:]) or math.prod(before[1:]) != math.prod(after[1:]):
        raise UnsupportedError("it mixes channels with an axis of unknown size")
    stride = math.prod(before[axis + 1 :])
    new_axis = max(j for j in range(1, len(after)) if math.prod(after[j:]) > stride)
    spread = np.broadcast_to(
        found.numbers.reshape(-1, 1), (math.prod(before[1:axis]), before[axis], stride)
    )
    rows = np.moveaxis(spread.reshape(after[1:]), new_axis - 1, -1).reshape(-1, after[new_axis])
    # Whatever shares a place on the new axis must go together.
    site.trace.tie(rows[0], np.unique(rows, axis=0))
    return Channels(new_axis, rows[0])


def flatten(site: Site) -> Channels | None:
    first = site.channel_axis() == 1
    return _reshaped(site, [0, *range(2, len(site.shape())), 1] if first else None)


def reshape(site: Site) -> Channels | None:
    result = _reshaped(site)
    if result is None:
        return None
    is_layer = isinstance(site.op, keras.Layer)
    target = list(np.atleast_1d(site.op.target_shape if is_layer else site.op.newshape).tolist())
    place, numbers = result.axis - is_layer, result.numbers

    def edit(kept: Kept) -> Edit:
        shape = list(target)
        if shape[place] != -1:
            shape[place] = count(kept, numbers)
        return Edit({"target_shape" if is_layer else "newshape": tuple(shape)})

    site.edit(edit)
    return result


def _relabelled(site: Site, move: Any) -> Channels | None:
    """Apply `move` to an array whose one long axis stands for the channels."""
    found = site.take()
    if found is None:
        return None
    marker = np.zeros([2 if axis == found.axis else 1 for axis in range(len(site.shape()))])
    moved: Array = move(marker)
    if 2 not in moved.shape:
        raise UnsupportedError("it reduces across channels")
    return Channels(moved.shape.index(2), found.numbers)


def _axes(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | tuple) else value


def reduce(site: Site) -> Channels | None:
    return _relabelled(site, lambda x: x.sum(_axes(site.op.axis), keepdims=site.op.keepdims))


def squeeze(site: Site) -> Channels | None:
    if site.op.axis is None:
        raise UnsupportedError("it names no axis, so a single channel would vanish")
    return _relabelled(site, lambda x: x.sum(_axes(site.op.axis)))


def pad(site: Site) -> Channels | None:
    found, widths = site.take(), site.op.pad_width
    if found and (len(widths) != len(site.shape()) or any(widths[found.axis])):
        raise UnsupportedError("it pads the channels")
    return found


RULES: dict[str, Rule] = {
    "Concatenate": concatenate,
    "Split": split,
    "GetItem": get_item,
    "Flatten": flatten,
    "Reshape": reshape,
    "Squeeze": squeeze,
    "Pad": pad,
    **dict.fromkeys(("Mean", "Sum", "Max", "Min", "Amax", "Amin", "Var", "Std"), reduce),
    "Permute": lambda s: _relabelled(s, lambda x: x.transpose(0, *s.op.dims)),
    "Transpose": lambda s: _relabelled(s, lambda x: x.transpose(s.op.axes)),
    "Swapaxes": lambda s: _relabelled(s, lambda x: x.swapaxes(s.op.axis1, s.op.axis2)),
    "Moveaxis": lambda s: _relabelled(s, lambda x: np.moveaxis(x, s.op.source, s.op.destination)),
    "ExpandDims": lambda s: _relabelled(s, lambda x: np.expand_dims(x, _axes(s.op.axis))),
    "RepeatVector": lambda s: _relabelled(s, lambda x: x[:, None]),
}
