"""Measurement decides which layers of the x86 form can't do with activations of 7 bits."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.quantized import Quantized, Tolerance
from kerf.nets.net import Net
from kerf.nets.tree import hooked
from kerf.targets.serving.x86 import IntegerProduct
from kerf.utils.arrays import Array

_LARGEST_ERROR = 0.1
"""Seven bits usually cost a layer 2% of its output. More means a few inputs dwarf the others."""

Products = Mapping[str, IntegerProduct]


def too_coarse(net: Net, products: Products, quantized: Quantized) -> list[str]:
    """Return the paths of the kernels that must stay float."""
    if not products:
        return []
    tolerance = quantized.tolerance
    usual = quantized.calibration or (tolerance.batches if tolerance else [])
    found = [
        x for batch in (*usual[:1], *_extremes(quantized)) for x in _uneven(net, products, batch)
    ]
    if tolerance and (others := {x: products[x] for x in products if x not in found}):
        found += _costliest(net, others, tolerance)
    return list(dict.fromkeys(found))


def _extremes(quantized: Quantized) -> Iterator[list[Array]]:
    """Yield, for each unbounded input, the training sample with its largest value.

    That value sets the step for all the others of its row, and a draw of samples may miss it.
    """
    peaks: dict[int, tuple[float, list[Array]]] = {}
    for batch in quantized.training() if quantized.training and quantized.unbounded else ():
        for place in quantized.unbounded:
            sizes = np.abs(batch[place]).reshape(len(batch[place]), -1).max(axis=1)
            if place not in peaks or sizes.max() > peaks[place][0]:
                # It comes twice, as oneDNN may be slow on a lone sample.
                peaks[place] = sizes.max(), [values[[sizes.argmax()] * 2] for values in batch]
    return (batch for _, batch in peaks.values())


def _uneven(net: Net, products: Products, batch: Sequence[Array]) -> list[str]:
    """Return the kernels whose own output the rounding spoils, on this batch."""
    found = []

    def tried(path: str, call: Callable[..., Any], inputs: Any, **options: Any) -> Any:
        outputs = call(inputs, **options)
        if (
            not isinstance(inputs, tf.Tensor)
            or not tf.executing_eagerly()
            or np.linalg.norm(call(products[path].with_rounding(inputs), **options) - outputs)
            > _LARGEST_ERROR * np.linalg.norm(outputs)
        ):
            found.append(path)
        return outputs

    with hooked((product.layer, partial(tried, path)) for path, product in products.items()):
        net(batch)
    return found


def _costliest(net: Net, products: Products, tolerance: Tolerance) -> list[str]:
    """Return the fewest kernels, by their own cost, without which the answers are close enough."""

    def traced(switches: Any, *inputs: Any) -> list[Any]:
        def rounding(place: int, product: IntegerProduct, call: Any, x: Any, **options: Any) -> Any:
            rounded = tf.ensure_shape(product.with_rounding(x), x.shape)
            return call(tf.where(switches[place], rounded, x), **options)

        with hooked((x.layer, partial(rounding, n, x)) for n, x in enumerate(products.values())):
            return net(inputs)

    specs = [tf.TensorSpec([len(products)], tf.bool), *net.specs]
    function = tf.function(traced, autograph=False).get_concrete_function(*specs)

    def excess(rounded: Collection[str]) -> float:
        switches = tf.constant([path in rounded for path in products])
        return tolerance.excess(lambda x: [y.numpy() for y in function(switches, *x)], net.predict)

    if excess(products) <= 1:
        return []
    ranked = sorted(products, key=lambda path: -excess([path]))
    return ranked[: bisect_left(range(len(ranked)), True, 1, key=lambda n: excess(ranked[n:]) <= 1)]
