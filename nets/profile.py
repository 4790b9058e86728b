"""This module counts the arithmetic and memory that one sample takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers

from kerf.nets.kernels import Kernel, find_kernels
from kerf.nets.net import Net
from kerf.nets.speedups import in_pairs
from kerf.nets.tree import Hook, hooked
from kerf.utils.arrays import Array

ATTENTION = (layers.MultiHeadAttention, layers.GroupQueryAttention)


@dataclass
class Profile:
    """A profile counts the FLOPs of kernels and attention, a multiply-add being two."""

    positions: dict[str, int] = field(default_factory=dict)
    """They count, by kernel path, how many times each weight is multiplied."""
    attention_flops: dict[str, int] = field(default_factory=dict)
    """They count, by layer path, the scores and their weighted sum, which involve no weight."""
    flops: int = 0
    largest_tensor: int = 1
    all_tensors: int = 1

    def batch_size(self, most: int = 128) -> int:
        """Return a batch size whose activations fit in 400 MB of float32, but never one."""
        return int(np.clip(100_000_000 // self.all_tensors, min(2, most), most))


def first_input(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return keras.tree.flatten(args[0] if args else next(iter(kwargs.values())))[0]


def profile(net: Net, inputs: Sequence[Array]) -> Profile:
    result = Profile()
    kernels, _ = find_kernels(net)

    def count_rows(kernel: Kernel, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        x = first_input(args, kwargs)
        assert kernel.reader is not None
        if kernel.kind in ("transposed", "recurrent"):
            channels = kernel.variable.shape[-1] if kernel.kind == "transposed" else x.shape[-1]
            count = math.prod(x.shape) // channels
        else:
            view, leading = kernel.reader(np.zeros(x.shape, np.float32))
            count = math.prod(view.shape[:leading])
        result.positions[kernel.path] = result.positions.get(kernel.path, 0) + count
        result.flops += 2 * count * kernel.size
        return call(*args, **kwargs)

    def count_attention(path: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(("query", "value"), args, strict=False)), **kwargs}
        pairs = math.prod(given["query"].shape[:-1]) * math.prod(given["value"].shape[1:-1])
        config = net.layers[path].get_config()
        heads = config.get("num_heads") or config["num_query_heads"]
        key = config.get("key_dim") or config["head_dim"]
        flops = 2 * pairs * heads * (key + (config.get("value_dim") or key))
        result.attention_flops[path] = result.attention_flops.get(path, 0) + flops
        result.flops += flops
        return call(*args, **kwargs)

    def count_values(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        for output in keras.tree.flatten(outputs):
            values = getattr(output, "flat_values", output)  # Split text is a ragged tensor.
            size = math.prod(getattr(values, "shape", ()))
            result.largest_tensor = max(result.largest_tensor, size)
            result.all_tensors += size
        return outputs

    hooks: list[tuple[Any, Hook]] = [
        (k.source, partial(count_rows, k)) for k in kernels if k.source
    ]
    for path, layer in net.layers.items():
        if isinstance(layer, ATTENTION):
            hooks.append((layer, partial(count_attention, path)))
    cells = {id(x.cell) for x in net.layers.values() if isinstance(x, layers.RNN)}
    hooks += [(x, count_values) for x in net.layers.values() if id(x) not in cells]
    with hooked(hooks), in_pairs(net):
        net([values[:1] for values in inputs])
    return result
