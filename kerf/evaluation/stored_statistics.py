"""A model's first normalising layer remembers the mean and the variance of the training data."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from keras import layers

from kerf.nets.net import Net
from kerf.nets.tree import hooked
from kerf.utils.arrays import Array


class _Reached(BaseException):
    """This ends the pass at the first such layer. Keras would rewrite an `Exception`."""


def distance_from_stored(net: Net, inputs: Sequence[Array]) -> float | None:
    """Return how far these inputs are from those statistics, or None if the model has none.

    It is the median over channels of hypot(shift of the mean in deviations, log ratio of those).
    """

    def stop(layer: Any, call: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly() and isinstance(x, tf.Tensor):
            raise _Reached(layer, np.asarray(x, np.float64))
        return call(x, *args, **kwargs)

    kinds = layers.BatchNormalization | layers.Normalization
    found = [x for x in net.layers.values() if isinstance(x, kinds) and not getattr(x, "invert", 0)]
    try:
        with hooked((layer, partial(stop, layer)) for layer in found):
            _ = found and net(inputs)
    except _Reached as reached:
        return _distance(*reached.args)
    return None


def _distance(layer: Any, values: Array) -> float | None:
    is_running = isinstance(layer, layers.BatchNormalization)
    stored = (
        (layer.moving_mean, layer.moving_variance) if is_running else (layer.mean, layer.variance)
    )
    mean, variance = (np.asarray(each, np.float64).ravel() for each in stored)
    kept = {axis % values.ndim for axis in np.ravel(layer.axis).tolist()}
    axes = tuple(set(range(values.ndim)) - kept)
    our_mean, our_variance = values.mean(axes).ravel(), values.var(axes).ravel()
    varies = (variance > 0) & (our_variance > 0)
    if not varies.any():
        return None
    logs = np.log(variance[varies])
    # Running variances start at 1, and after a short training they still say more about that.
    if logs.std() < 0.25 and np.median(logs) < 1 and (is_running or not logs.any()):
        return None
    shifts = (our_mean - mean)[varies] / np.sqrt(variance[varies])
    return float(np.median(np.hypot(shifts, (np.log(our_variance[varies]) - logs) / 2)))
