"""This module counts the arithmetic and memory that one sample takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers

from kerf.nets.blocks import is_language_model
from kerf.nets.graph import Step
from kerf.nets.kernels import Kernel, find_kernels, watching
from kerf.nets.net import Net
from kerf.nets.speedups import in_pairs
from kerf.nets.tree import hooked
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
    """It leaves out the logits of a tied head, which no later layer reads."""
    all_tensors: int = 1
    fewest: int = 2
    """A convolution is slow on a lone sample, as `utils/onednn.py` says."""

    def batch_size(self, most: int = 128) -> int:
        """Return a batch size whose activations fit in 400 MB of float32."""
        return int(np.clip(100_000_000 // self.all_tensors, min(self.fewest, most), most))


def first_input(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return keras.tree.flatten(args[0] if args else next(iter(kwargs.values())))[0]


def _is_attention_product(step: Step) -> bool:
    """Opened attention multiplies two tensors of the graph, with no layer around them."""
    kind = type(step.operation).__name__
    plain = kind == "Einsum" and len(step.inputs) == 2 and "." not in step.operation.subscripts
    return plain or kind in ("DotProductAttention", "CausalAttention")


def profile(net: Net, inputs: Sequence[Array]) -> Profile:
    kernels, _ = find_kernels(net)
    result = Profile(fewest=1 if is_language_model(net) else 2)

    def count_rows(kernel: Kernel, x: Any) -> None:
        assert kernel.reader is not None
        if kernel.kind in ("transposed", "recurrent"):
            channels = kernel.variable.shape[-1] if kernel.kind == "transposed" else x.shape[-1]
            count = math.prod(x.shape) // channels
        else:
            view, leading = kernel.reader(np.zeros(x.shape, np.float32))
            count = math.prod(view.shape[:leading])
        result.positions[kernel.path] = result.positions.get(kernel.path, 0) + count
        result.flops += 2 * count * kernel.size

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

    def count_product(path: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        first, second, *_ = (
            x.shape for x in keras.tree.flatten([args, kwargs]) if hasattr(x, "shape")
        )
        if subscripts := getattr(products[path], "subscripts", None):
            sizes = dict(
                zip(subscripts.split("->")[0].replace(",", ""), (*first, *second), strict=False)
            )
            flops = 2 * math.prod(sizes.values())
        else:
            flops = 4 * math.prod(first) * second[1]
        result.attention_flops[path] = result.attention_flops.get(path, 0) + flops
        result.flops += flops
        return output

    def count_values(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        for output in keras.tree.flatten(outputs):
            values = getattr(output, "flat_values", output)  # Split text is a ragged tensor.
            size = math.prod(getattr(values, "shape", ()))
            if "reverse" not in kwargs and not isinstance(layer, keras.Model):
                result.largest_tensor = max(result.largest_tensor, size)
            result.all_tensors += size
        return outputs

    steps = net.graph.steps if net.graph else []
    products = {step.path: step.operation for step in steps if _is_attention_product(step)}
    hooks = watching(kernels, count_rows)
    hooks += [(operation, partial(count_product, path)) for path, operation in products.items()]
    for path, layer in net.layers.items():
        if isinstance(layer, ATTENTION):
            hooks.append((layer, partial(count_attention, path)))
    cells = {id(x.cell) for x in net.layers.values() if isinstance(x, layers.RNN)}
    hooks += [(x, partial(count_values, x)) for x in net.layers.values() if id(x) not in cells]
    with hooked(hooks), in_pairs(net):
        net([values[:1] for values in inputs])
    return result
