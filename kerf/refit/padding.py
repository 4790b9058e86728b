"""Padding that a model masks can't reach its outputs, so it counts in no statistic.

A mask alone doesn't show that, since a layer such as Flatten reads every position. So the gradient
of the outputs decides: a kernel leaves out the positions of a mask if it is zero at all of them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from kerf.core.data import Batch
from kerf.evaluation.job import Job
from kerf.nets.kernels import Kernel
from kerf.nets.profile import first_input
from kerf.nets.speedups import sped_up
from kerf.nets.tree import Seen, hooked
from kerf.refit.importances import projection
from kerf.utils.arrays import Array, generator

RealPositions = Callable[[str, int], Array | None]
"""For a kernel's path and the number of its call, this is false at padding. None says all count."""

_SEARCHED_BATCHES = 8
"""Padding that none of these batches has is too rare to move a statistic."""
_NEGLIGIBLE = 1e-6
"""A mask that lowers attention scores by a finite amount leaves a trace of a gradient."""


class Padding:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._maskers = [layer for layer in job.net.layers.values() if _makes_mask(layer)]
        self._masker_calls: int | None = None
        self._by_call: dict[tuple[str, int], list[int]] = defaultdict(list)
        """These are the numbers of the masks that hold for each call of a kernel."""
        self._by_step: dict[str, list[int]] = defaultdict(list)
        """These are the same for a kernel that is called once a step, as by TimeDistributed."""
        if self._maskers or any(_may_be_mask(p.name, p.dtype, p.shape) for p in job.net.inputs):
            batches = job.calibration_samples.batches(job.profile.batch_size(32))
            for batch in islice(batches, _SEARCHED_BATCHES):
                if not all(mask.all() for mask in self._masks(batch.inputs)):
                    self._test(batch)
                    break

    def of(self, inputs: Sequence[Array]) -> RealPositions:
        masks = self._masks(inputs) if self._by_call or self._by_step else []

        def real(path: str, call: int) -> Array | None:
            found = [masks[number] for number in self._by_call.get((path, call), ())]
            found = found or [masks[number][:, call] for number in self._by_step.get(path, ())]
            return np.all(found, axis=0) if found else None

        return real

    def _masks(self, inputs: Sequence[Array]) -> list[Array]:
        """Return all that may be a mask: the nonzeros of some inputs, and what layers work out."""
        net = self._job.net
        given = (
            # A mask of queries by keys pads the keys that no query sees.
            (x != 0) if x.ndim == 2 else (x != 0).any(axis=1)
            for port, x in zip(net.inputs, inputs, strict=True)
            if _may_be_mask(port.name, port.dtype, port.shape)
        )
        made: list[Array] = []

        def record(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not (kwargs.get("reverse") or args[1:] == (True,)):
                made.append(np.asarray(layer.compute_mask(first_input(args, kwargs))))
            if len(made) == self._masker_calls:
                raise Seen
            return call(*args, **kwargs)

        if self._maskers:
            with hooked((x, partial(record, x)) for x in self._maskers), suppress(Seen):
                net(inputs)
            self._masker_calls = len(made)
        return [*given, *made]

    def _test(self, batch: Batch) -> None:
        masks = self._masks(batch.inputs)
        for path, sizes in _gradient_sizes(self._job, batch).items():
            for number, mask in enumerate(masks):
                if mask.ndim == 2 and len(sizes) == mask.shape[1] > 1:
                    steps = [each.reshape(len(each), -1).max(axis=1) for each in sizes]
                    if len({len(each) for each in steps}) == 1 and _hides(mask, np.stack(steps, 1)):
                        self._by_step[path].append(number)
                for call in (call for call, each in enumerate(sizes) if _hides(mask, each)):
                    self._by_call[path, call].append(number)


def _makes_mask(layer: Any) -> bool:
    masks_zero = isinstance(layer, layers.Embedding) and layer.mask_zero
    return masks_zero or isinstance(layer, layers.Masking)


def _may_be_mask(name: str, dtype: str, shape: Sequence[int | None]) -> bool:
    """Tokens are among them, as a model may compare them with zero itself."""
    if "mask" in name.lower() and dtype != "string":
        return len(shape) in (1, 2)
    return len(shape) == 1 and ("int" in dtype or dtype == "bool")


def _hides(mask: Array, sizes: Array) -> bool:
    if mask.all() or mask.ndim < 2 or sizes.shape[: mask.ndim] != mask.shape:
        return False
    return bool(sizes[~mask].max() < _NEGLIGIBLE * sizes.max())


def _gradient_sizes(job: Job, batch: Batch) -> dict[str, list[Array]]:
    """Return, for each call of each kernel, how much the outputs depend on each position."""
    net, watched = job.net, list[tuple[str, Any]]()

    def watch(kernel: Kernel, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = kernel.input_of(args, kwargs)
        if kernel.source is not None and given is None:  # A tied table is only looked up here.
            return call(*args, **kwargs)
        if kernel.kind == "recurrent":  # Its output may have no positions.
            tape.watch(given)
        output = call(*args, **kwargs)
        watched.append((kernel.path, given if kernel.kind == "recurrent" else output))
        tape.watch(watched[-1][1])
        return output

    hooks = [
        (kernel.source or net.layers[kernel.layer_path], partial(watch, kernel))
        for kernel in job.kernels
        if kernel.source is not None or kernel.kind == "embedding"
    ]
    with sped_up(net, "float32"), hooked(hooks):  # noqa: SIM117
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            total = projection(job, batch, generator(job.options.seed, "padding"))
    gradients = tape.gradient(total, [x for _, x in watched], unconnected_gradients="zero")
    sizes = defaultdict(list)
    for (path, _), gradient in zip(watched, gradients, strict=True):
        values = np.abs(keras.ops.convert_to_numpy(tf.convert_to_tensor(gradient)))
        sizes[path].append(np.atleast_1d(values.max(axis=-1)))
    return sizes
