"""Large inputs of a language model's kernels are scaled down, and their weights up.

With inputs of size x and weights of size w, rounding to nearest errs least where the factor is
sqrt(x / w) (SmoothQuant, Xiao et al., 2023; AWQ, Lin et al., 2024). GPTQ already makes up for much
of the error on large inputs, so x counts by its root. The inverse goes into the layer that makes
the inputs, and the model answers as it did.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from keras import layers

from kerf.evaluation.job import Job
from kerf.nets.kernels import Kernel, find_kernels, watching
from kerf.nets.language.attention import CausalAttention
from kerf.nets.net import Net
from kerf.nets.tree import hooked
from kerf.utils.arrays import Array

_BATCHES, _MOST = 6, 16.0


class _Site(NamedTuple):
    maker: Any
    """This is a norm, or a kernel."""
    readers: list[Kernel]
    sources: Array
    """For each input of the readers, this is the maker's output that it follows."""


def smoothed(job: Job, paths: Collection[str]) -> Net:
    """Return a copy in which only these kernels, and the norms before them, have changed."""
    net = job.net.copy()
    sites = [*_sites(net, [k for k in find_kernels(net)[0] if k.path in paths])]
    powers = defaultdict[str, Any](float)

    def record(kernel: Kernel, x: Any) -> None:
        squares = np.square(kernel.rows(x)[0])  # Each token is rounded by its own range.
        powers[kernel.path] += (squares / (squares.mean(1, keepdims=True) + 1e-30)).sum(0)

    with hooked(watching((site.readers[0] for site in sites), record)):
        for batch in islice(job.batches(job.calibration_samples), _BATCHES):
            net(batch.inputs)
    for maker, readers, sources in sites:
        squares = (np.square(kernel.matrix()[0]) for kernel in readers)
        weights = sum((x / (x.mean(0) + 1e-30)).mean(1) for x in squares)
        sizes = [np.bincount(sources, x) + 1e-30 for x in (powers[readers[0].path], weights)]
        factors = (np.sqrt(sizes[0]) / sizes[1]) ** 0.25
        factors = np.clip(factors / np.median(factors), 1 / _MOST, _MOST).astype(np.float32)
        for kernel in readers:
            kernel.variable.assign(kernel.from_matrix(kernel.matrix() * factors[sources, None]))
        if isinstance(maker, Kernel):
            maker.variable.assign(maker.from_matrix(maker.matrix() / factors))
        for weight in [maker.bias] if isinstance(maker, Kernel) else maker.weights:
            if weight is not None:
                weight.assign(weight / factors.reshape(weight.shape))
    return net


def _sites(net: Net, kernels: list[Kernel]) -> Iterator[_Site]:
    assert net.graph is not None
    graph, dense = net.graph, {id(k.source): k for k in kernels if k.source is not None}
    dense = {key: k for key, k in dense.items() if not isinstance(k.source, layers.Embedding)}
    makers = {step.outputs[0]: dense.get(id(step.operation)) for step in graph.steps}
    for step in graph.steps:
        reading = [id(each.operation) for each in graph.readers.get(step.outputs[0], ())]
        if not reading or not dense.keys() >= set(reading):
            continue
        readers, layer = [dense[key] for key in reading], step.operation
        sources = np.arange(readers[0].layout.shape[1])
        if isinstance(layer, layers.RMSNormalization | layers.LayerNormalization):
            yield _Site(layer, readers, sources)
        elif isinstance(layer, layers.Multiply) and (up := makers.get(step.inputs[1])):
            yield _Site(up, readers, sources)
        elif isinstance(layer, CausalAttention) and (value := makers.get(step.inputs[2])):
            (heads, width), shared = step.node.outputs[0].shape[2:], value.layout.shape[2]
            by_head = np.arange(shared).reshape(-1, width)
            yield _Site(value, readers, np.repeat(by_head, heads // len(by_head), 0).ravel())
