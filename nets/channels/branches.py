"""A residual branch that loses all of its heads or units is taken out of the graph."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from kerf.nets.channels.coupling import Coupling
from kerf.nets.kernels import Kernel, find_kernels
from kerf.nets.linear import following_sum, projecting_step
from kerf.nets.net import Net
from kerf.nets.rewrite import Edit


def find_branches(net: Net, kernels: Sequence[Kernel], coupling: Coupling) -> dict[str, str]:
    """Return, for each group that is a whole branch, the path of the kernel that ends it."""
    readers = [
        (kernel, coupling.label[part.numbers])
        for kernel in kernels
        for part in coupling.slices.get(kernel.path, [])
        if part.summed
    ]
    found = {}
    for group in coupling.groups:
        own = [(kernel, read) for kernel, read in readers if group.channels[0] in read]
        if len(own) == 1 and np.isin(own[0][1], group.channels).all():
            step = projecting_step(net, own[0][0])
            if step and following_sum(net, step):
                found[group.name] = own[0][0].path
    # Without any attention the padding mask would go unread, which Keras doesn't allow.
    found.pop(next((name for name in found if name.endswith("/heads")), ""), None)
    return found


def without_branches(net: Net, paths: Iterable[str]) -> Net:
    """Replace the branches that these kernels end by their biases. The kernels must be zero."""
    kernels, edits = {kernel.path: kernel for kernel in find_kernels(net)[0]}, {}
    for kernel in map(kernels.__getitem__, paths):
        step = projecting_step(net, kernel)
        found = following_sum(net, step) if step else None
        assert found is not None
        name = found[0].operation.name
        layer = keras.layers.Identity(name=name)
        if kernel.bias is not None:
            layer = keras.layers.Rescaling(1.0, kernel.bias.numpy().tolist(), name=name)
        edits[id(found[0].operation)] = Edit(call=partial(_on_shortcut, layer, found[1]))
    return net.copy(edits) if edits else net


def _on_shortcut(layer: Any, place: int, *args: Any, **kwargs: Any) -> Any:
    return layer(keras.tree.flatten([args, kwargs])[place])
