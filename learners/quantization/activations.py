"""An integer runtime rounds some tensors to 8 bits, and their ranges are calibrated here."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from keras import layers

from kerf.core.ranges import Histogram
from kerf.evaluation.fidelity import Fidelity, hooked_predict, unbounded_inputs
from kerf.evaluation.job import Job
from kerf.nets.graph import Graph, Step
from kerf.nets.kernels import find_kernels, is_stock
from kerf.nets.net import Net
from kerf.nets.tree import hooked
from kerf.recovery.compressed import Compressed


def trained_ranges(job: Job, compressed: Compressed) -> dict[str, tuple[float, float]]:
    """Return the ranges to which fine-tuning rounds layers' outputs, as the file will.

    Only a classifier of bounded inputs may learn ranges that cut its activations off. If they cost
    it too much, the exporter gives them up, and the weights must not have adapted to them.
    """
    clips = compressed.activation_bits == 8 and not job.task.regresses
    if not clips or unbounded_inputs(job.range_batches()):
        return {}
    net = compressed.net
    ranges = _activation_ranges(job, net, set(compressed.constraints))
    if compressed.integers_demanded:
        return ranges
    rounded = replace(compressed, activations=ranges)
    excess = Fidelity(job, False).excess(hooked_predict(net, rounded.hooks()), net.predict)
    return ranges if excess <= 1 else {}


def _activation_ranges(
    job: Job, net: Net, kernel_paths: set[str]
) -> dict[str, tuple[float, float]]:
    """Return them by layer path. The exporter calibrates the rest, mostly inside layers."""
    steps = _rounded_steps(net, kernel_paths)
    histograms = {step.path: Histogram() for step in steps}

    def record(path: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        histograms[path].add(np.asarray(output))
        return output

    with hooked((step.operation, partial(record, step.path)) for step in steps):
        for batch in job.range_samples.batches(job.profile.batch_size(64)):
            net(batch.inputs)
    return {
        path: found.best_range()
        for path, found in histograms.items()
        if found.is_finite and found.high > found.low
    }


def _rounded_steps(net: Net, kernel_paths: set[str]) -> list[Step]:
    """Return the ends of the runs that become one op: a product or a sum, a BatchNorm, a ReLU."""
    graph = net.graph
    if graph is None:
        return []
    products = {
        id(kernel.source)
        for kernel in find_kernels(net)[0]
        if kernel.path in kernel_paths and kernel.kind != "recurrent"
    }
    found = []
    for step in graph.steps:
        layer = step.operation
        if id(layer) not in products and not is_stock(layer, layers.Add):
            continue
        if _activation(layer) not in ("linear", "relu", "relu6"):
            continue
        end = _fused(graph, step)
        readers = graph.readers.get(end.outputs[0], [])
        # Clipping harms outputs and logits far more than their squared error says.
        last = end.outputs[0] in graph.outputs or any(_is_softmax(r.operation) for r in readers)
        if not last and len(graph.calls(end.operation)) == 1:
            found.append(end)
    return found


def _fused(graph: Graph, step: Step) -> Step:
    for fuses in (_is_norm, _is_relu):
        reader = graph.only_reader(step)
        if reader and _activation(step.operation) == "linear" and fuses(reader.operation):
            step = reader
    return step


def _activation(layer: Any) -> str:
    function = getattr(layer, "activation", None)
    return "linear" if function is None else getattr(function, "__name__", "")


def _is_norm(layer: Any) -> bool:
    return is_stock(layer, layers.BatchNormalization)


def _is_relu(layer: Any) -> bool:
    if is_stock(layer, layers.ReLU):
        return not layer.negative_slope and not layer.threshold and layer.max_value in (None, 6)
    return is_stock(layer, layers.Activation) and _activation(layer) in ("relu", "relu6")


def _is_softmax(layer: Any) -> bool:
    plain = is_stock(layer, layers.Activation) and _activation(layer) == "softmax"
    return plain or is_stock(layer, layers.Softmax)
