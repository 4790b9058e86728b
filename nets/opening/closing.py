"""A result whose structure is unchanged goes back into the class that the user brought."""

import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from kerf.nets.decoding import joined
from kerf.nets.hub.tasks import with_weights
from kerf.nets.language.rotation import weights_turned_back
from kerf.nets.net import Net


def closed(net: Net) -> Any:
    """Return the model as the user should get it: in its own class if it fits, or else opened."""
    net = joined(net)
    if (origin := net.origin) is None:
        return net.model
    originals = {path: origin.net.weights[source] for path, source in origin.sources.items()}
    if _sizes(originals) != _sizes(net.weights):
        return net.model
    values = {path: weight.value for path, weight in net.weights.items()} | weights_turned_back(net)
    changed = {
        source: tf.reshape(values[path], originals[path].shape)
        for path, source in origin.sources.items()
    }
    changed |= {
        origin.sources[x]: changed[origin.sources[x]] - y for x, y in origin.offsets.items()
    }
    if origin.from_hub and origin.net.graph is not None:
        return with_weights(origin.net.model, changed)
    return origin.net.copy(weights=changed).model


def _sizes(weights: Mapping[str, Any]) -> dict[str, int]:
    return {path: math.prod(weight.shape) for path, weight in weights.items()}
