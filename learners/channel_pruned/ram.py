"""The RAM that a model needs is a function of how many channels each group keeps."""

import math

import numpy as np
from keras import layers

from kerf.core.memory import Dataflow, Op
from kerf.evaluation.job import Job
from kerf.learners.channel_pruned import costs
from kerf.nets.channels.coupling import Coupling
from kerf.targets.base import Target
from kerf.utils.arrays import Array, generator

_IN_PLACE = (
    *(layers.Activation, layers.BatchNormalization, layers.Dropout, layers.Identity, layers.ReLU),
    *(layers.Add, layers.Multiply, layers.Subtract, layers.Rescaling, layers.Normalization),
    *(layers.Flatten, layers.Reshape),
)
"""The file fuses these into the op before them, or lets them write over their input."""
_IN_PLACE_FUNCTIONS = ("Add", "Multiply", "Relu", "Reshape", "Subtract")
_ORDERS = 6
"""The best order of the ops depends on the widths, so it is found for this many sets of them."""


class Ram:
    """This estimates the peak of the live activations, with what the runtime keeps beside them."""

    def __init__(self, job: Job, coupling: Coupling, target: Target, unpacks: bool) -> None:
        """`unpacks` allows for kernels that are narrower than a byte."""
        graph, arena, kernels = job.net.graph, target.arena, job.kernels
        assert graph is not None and arena is not None
        self._arena, self.fixed = arena, 0.0
        shapes = {t: port.shape for t, port in zip(graph.inputs, job.net.inputs, strict=True)}
        for step in graph.steps:
            shapes |= zip(step.outputs, (x.shape[1:] for x in step.node.outputs), strict=True)
        found = [coupling.trace.tensors.get(tensor) for tensor in range(len(shapes))]
        axes = [each.numbers if each else np.zeros(0, int) for each in found]
        self._widths = costs.Widths(coupling, axes)
        self._channels = np.maximum([*map(len, axes)], 1)
        values = [math.prod(n or 1 for n in shapes[tensor]) for tensor in range(len(shapes))]
        self._bytes_a_channel = arena.activation_bytes * np.array(values) / self._channels
        self._kernel_shares = costs.kernel_shares(coupling, kernels)
        self._kernel_sizes = np.array([kernel.size for kernel in kernels]) * unpacks
        outputs = [
            k.layout.shape[0] * k.layout.shape[2] * (not target.has_one_scale(k)) for k in kernels
        ]
        self._kept = arena.channel_bytes * np.array(outputs)
        self._owners = np.array(
            [[k.source is step.operation for step in graph.steps] for k in kernels]
        )
        self._ops = [
            Op(
                s.inputs,
                s.outputs,
                isinstance(op, _IN_PLACE) or type(op).__name__ in _IN_PLACE_FUNCTIONS,
            )
            for s in graph.steps
            for op in [s.operation]
        ]
        self._outputs = graph.outputs
        full = np.array([len(group.channels) for group in coupling.groups])
        shares = generator(0, "orders").uniform(0.25, 1, (_ORDERS - 1, len(full)))
        orders = {(*self._dataflow(np.ceil(full * x)).best_order(),) for x in (1, *shares)}
        self._live = [self._liveness(self._dataflow(full), order) for order in sorted(orders)]

    def _tensor_bytes(self, counts: Array) -> Array:
        channels = np.rint(self._widths(counts) * self._channels)
        multiple = self._arena.channel_multiple
        padded = np.where(self._channels > 1, np.ceil(channels / multiple) * multiple, 1)
        return padded * self._bytes_a_channel

    def _dataflow(self, counts: Array) -> Dataflow:
        sizes = np.rint(self._tensor_bytes(counts)).astype(int).tolist()
        return Dataflow(self._ops, dict(enumerate(sizes)), self._outputs)

    def _liveness(self, flow: Dataflow, order: tuple[int, ...]) -> Array:
        """Return a flag for each tensor and each step, with the steps in the graph's own order."""
        live = np.zeros((len(flow.sizes), len(order)))
        for buffer in flow.reordered(order).buffers():
            live[buffer.tensors[0], list(order[buffer.first : buffer.last + 1])] = 1
        return live

    def _needs(self, counts: Array) -> Array:
        """Return the bytes at each step (orders, ..., steps)."""
        weights, outputs = self._kernel_shares(counts)
        unpacked = np.minimum(weights * self._kernel_sizes, self._arena.unpacked) @ self._owners
        beside, sizes = (outputs @ self._kept + self.fixed)[..., None], self._tensor_bytes(counts)
        return np.array([sizes @ live + unpacked + beside for live in self._live])

    def __call__(self, counts: Array) -> Array:
        return self._needs(counts).max(axis=-1).min(axis=0)

    def slice_bytes(self, counts: Array, most: float) -> Array:
        """Return what each kernel adds to the file in slices, if it is narrower than a byte."""
        sizes, least = self._kernel_shares(counts)[0] * self._kernel_sizes, self._arena.unpacked
        # The step's own least slice is already among its needs.
        room = np.maximum(most - self._needs(counts).mean(axis=0), 0) @ self._owners.T + least
        slices = np.ceil(sizes / np.maximum(room, 1))
        return self._arena.slice_bytes * np.where(slices > 1, slices, 0)

    def share(self, counts: Array, most: float) -> Array:
        """Return the share of a budget that is used, with the excess of every step added up."""
        return together(np.moveaxis(self._needs(counts) / most, -1, 0)).min(axis=0)


def together(shares: Array) -> Array:
    """Join the shares of several budgets, which lie along the first axis.

    Within all of them the largest counts. Beyond, the excesses add up, so that a search sees what
    it gains by meeting one budget while another is still further off.
    """
    return np.minimum(shares.max(axis=0), 1) + np.maximum(shares - 1, 0).sum(axis=0)
