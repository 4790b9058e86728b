"""A roll-out imitates the refit in order, within its one pass through the net.

That refit lets each layer make up for the errors of those before it, so a score without it
overrates them. Here each layer's outputs are regressed on the original's, before its activation.
Mixing outputs is a change that its kernel could make, at a fraction of the cost of solving for it.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kerf.evaluation.job import Job
from kerf.nets.kernels import Kernel
from kerf.nets.net import Net
from kerf.nets.speedups import in_float32
from kerf.nets.tree import overridden
from kerf.refit.offsets import find_offset
from kerf.refit.padding import Padding
from kerf.refit.rows import RowPicker, real_places
from kerf.utils.arrays import Array, generator

_FEWEST, _ENOUGH = 6, 32
"""Outputs are mixed if a batch has the first number of rows for each, and on up to the second."""
_FOR_A_MEAN = (32, 256)
"""Otherwise each is only scaled and shifted, on this many rows. Fewer would be learned by heart."""
_RIDGE = 0.003


class _Site(NamedTuple):
    kernel: Kernel
    mixes: bool
    shifts: bool


class Corrections:
    """These are for a copy of the job's net, on batches of about this size."""

    def __init__(self, job: Job, net: Net, padding: Padding, size: int) -> None:
        self._job, self._net, self._padding, self._sites = job, net, padding, list[_Site]()
        self._rng, graph = generator(job.options.seed, "corrections"), job.net.graph
        fewest = _fewest_positions(job)
        for kernel in {k.layer_path: k for k in job.kernels}.values() if graph else ():
            assert graph is not None
            calls, (groups, _, outputs) = graph.calls(kernel.source), kernel.layout.shape
            if len(calls) != 1 or kernel.kind in ("recurrent", "embedding"):
                continue
            last = getattr(kernel.source, "data_format", "channels_last") == "channels_last"
            last &= calls[0].node.outputs[0].shape[-1] == groups * outputs
            rows = size * job.profile.positions.get(kernel.path, 0)
            distinct = min(rows, size * fewest[kernel.path])
            mixes = groups == 1 and distinct >= max(_FEWEST * outputs, _FOR_A_MEAN[0])
            shifts = find_offset(job.net, kernel) is not None and rows >= _FOR_A_MEAN[0]
            free = kernel.layer_path not in job.left_alone and hasattr(kernel.source, "activation")
            if last and free and (mixes or shifts):
                self._sites.append(_Site(kernel, mixes, shifts))

    def goals(self, inputs: Sequence[Array]) -> list[Array]:
        """Return three arrays for each layer: some rows' places, weights and original values."""
        found, real = dict[str, list[Array]](), self._padding.of(inputs)

        def record(site: _Site, y: Any) -> Any:
            path, rows = site.kernel.path, np.asarray(y, np.float32).reshape(-1, y.shape[-1])
            places = real_places(len(rows), real(path, 0))
            count = max(_ENOUGH * rows.shape[1] * site.mixes, _FOR_A_MEAN[1])
            places = np.sort(self._rng.permutation(places)[:count])
            samples, values = places * y.shape[0] // len(rows), rows[places]
            scales = RowPicker(site.kernel, 1, self._rng).scales(samples, values[None])
            found[path] = [places[scales > 0], scales[scales > 0, None], values[scales > 0]]
            return y

        if self._sites:
            net = self._job.net
            with in_float32(net), self._before_activations(net, [record] * len(self._sites)):
                net(inputs)
        return [each for site in self._sites for each in found[site.kernel.path]]

    def applied(self, goals: Sequence[Any]) -> AbstractContextManager[None]:
        each = [partial(_corrected, *goals[at : at + 3]) for at in range(0, len(goals), 3)]
        return self._before_activations(self._net, each)

    def _before_activations(
        self, net: Net, changes: Sequence[Callable[[_Site, Any], Any]]
    ) -> AbstractContextManager[None]:
        def changed(site: _Site, change: Any) -> tuple[Any, str, Any]:
            layer = net.layers[site.kernel.layer_path]
            activation = layer.activation
            return layer, "activation", lambda y: activation(change(site, y))

        return overridden([*map(changed, self._sites, changes)])


def _fewest_positions(job: Job) -> dict[str, float]:
    """Return, for each kernel, the fewest rows of a sample that it or an earlier one computes.

    The error of a squeeze-and-excite gate is the same all over an image. A mixture that is fitted
    on a few images would undo it for each of them, which no refit can do for new ones.
    """
    found, fewest = {}, math.inf
    for kernel in job.kernels:
        if kernel.kind != "embedding":
            fewest = min(fewest, job.profile.positions.get(kernel.path) or math.inf)
        found[kernel.path] = fewest
    return found


def _corrected(places: Any, scales: Any, wanted: Any, site: _Site, y: Any) -> Any:
    """A gradient takes the mixture as given."""
    width = y.shape[-1]
    rows = tf.reshape(y, (-1, width))
    ours = tf.cast(tf.gather(rows, places), tf.float32)
    missed, means = wanted - ours, [tf.zeros((1, width))] * 2
    if site.shifts:
        weights = tf.math.divide_no_nan(scales**2, tf.reduce_sum(scales**2))
        means = [tf.matmul(weights, x, transpose_a=True) for x in (ours, missed)]
    ours, missed = (
        tf.stop_gradient((x - m) * scales) for x, m in zip((ours, missed), means, strict=True)
    )
    powers = tf.reduce_sum(ours**2, 0)
    ridge = _RIDGE * (powers + 0.03 * tf.reduce_mean(powers)) + 1e-20
    if site.mixes:
        hessian = tf.linalg.set_diag(tf.matmul(ours, ours, transpose_a=True), powers + ridge)
        cross = tf.matmul(ours, missed, transpose_a=True)
        change = tf.linalg.cholesky_solve(tf.linalg.cholesky(hessian), cross)
        rows @= tf.cast(change + tf.eye(width), y.dtype)
        shift = means[1] - means[0] @ change
    else:
        change = tf.reduce_sum(ours * missed, 0) / (powers + ridge)
        rows *= tf.cast(1 + change, y.dtype)
        shift = means[1] - means[0] * change
    return tf.ensure_shape(tf.reshape(rows + tf.cast(shift, y.dtype), tf.shape(y)), y.shape)
