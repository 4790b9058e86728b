"""An image model's report shows a few channels of a few layers, before and after."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from keras import layers

from kerf.evaluation.job import Job
from kerf.nets.kernels import CONVOLUTIONS, DEPTHWISE, SEPARABLE
from kerf.nets.net import Net
from kerf.nets.speedups import in_pairs
from kerf.nets.tree import hooked
from kerf.reports.page import Maps
from kerf.utils.arrays import Array

_LAYERS = 3
_CHANNELS = 4
_SMALLEST = 4


def feature_maps(job: Job, compressed: Net) -> list[Maps]:
    if not any(len(port.shape) == 3 for port in job.net.inputs):
        return []
    inputs = job.score_samples.take(slice(1)).inputs
    before, after = _outputs(job.net, inputs), _outputs(compressed, inputs)
    paths = [path for path in after if path in before]
    # Folding a BatchNorm changes the convolution before it, but not the activation behind it.
    paths = [path for path in paths if _is_activated(compressed.layers[path])] or paths
    places = np.linspace(0, len(paths) - 1, min(_LAYERS, len(paths))).round().astype(int)
    return [_paired(paths[i], before[paths[i]], after[paths[i]]) for i in places]


def _is_activated(layer: Any) -> bool:
    return getattr(getattr(layer, "activation", None), "__name__", "") != "linear"


def _outputs(net: Net, inputs: list[Array]) -> dict[str, Array]:
    """Return each layer's (channels, height, width) by path, in the order of the calls."""
    found: dict[str, Array] = {}
    first = any(getattr(x, "data_format", "") == "channels_first" for x in net.layers.values())

    def record(path: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if len(output.shape) == 4:
            maps = np.moveaxis(np.asarray(output[0], np.float32), 0 if first else -1, 0)
            if min(maps.shape[1:]) >= _SMALLEST:
                found.setdefault(path, np.nan_to_num(maps))
        return output

    kinds = (*CONVOLUTIONS, *DEPTHWISE, *SEPARABLE, layers.ReLU, layers.Activation)
    hooks = [(x, partial(record, p)) for p, x in net.layers.items() if isinstance(x, kinds)]
    with hooked(hooks), in_pairs(net):
        net(inputs)
    return found


def _paired(path: str, before: Array, after: Array) -> Maps:
    """Pair the channels that vary most with the original's that are most like them."""
    chosen = np.argsort(-after.std(axis=(1, 2)), kind="stable")[:_CHANNELS]
    partners = chosen
    if len(before) != len(after):
        distances = [np.square(before - after[channel]).sum(axis=(1, 2)) for channel in chosen]
        partners = np.argmin(distances, axis=1)
    return Maps(path, before[partners], after[chosen])
