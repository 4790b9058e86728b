"""This module takes layers and their weights out of tfmot's wrappers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kerf.utils.arrays import Array
from kerf.utils.tfmot import load_tfmot

_QUANTIZERS = ("QuantizeWrapper", "QuantizeWrapperV2")
_WRAPPERS = ("PruneLowMagnitude", "ClusterWeights", "QuantizeAnnotate", *_QUANTIZERS)


@contextmanager
def tfmot_classes() -> Iterator[None]:
    """Let Keras 2 load a file that has tfmot's classes."""
    tfmot = load_tfmot()
    with (
        tfmot.sparsity.keras.prune_scope(),
        tfmot.clustering.keras.cluster_scope(),
        tfmot.quantization.keras.quantize_scope(),
    ):
        yield


def is_fake_quantizer(layer: Any) -> bool:
    return type(layer).__name__ in (*_QUANTIZERS, "QuantizeLayer")


def unwrapped(layer: Any) -> Any:
    """Return the plain layer, or None for one that only rounds its input."""
    if type(layer).__name__ == "QuantizeLayer":
        return None
    return unwrapped(layer.layer) if type(layer).__name__ in _WRAPPERS else layer


def weights_of(layer: Any, names: Sequence[str]) -> list[Array]:
    """Return the plain layer's weights as it computes with them, by their Keras 3 `names`."""
    kind = type(layer).__name__
    if kind == "PruneLowMagnitude":
        masks = {id(weight): mask for weight, mask, _ in layer.pruning_vars}
        return [(w * masks.get(id(w), 1)).numpy() for w in layer.layer.weights]
    if kind not in ("ClusterWeights", *_QUANTIZERS):
        return unwrapped(layer).get_weights()
    # These two take weights out of the layer's own list, and so lose their order.
    found = {_short(weight.name): weight for weight in layer.weights}
    for name, algorithm in getattr(layer, "clustering_algorithms", {}).items():
        indices, original = layer.pulling_indices[name], layer.original_clusterable_weights[name]
        found[_short(name)] = algorithm.get_clustered_weight(indices, original)
    found.setdefault("kernel", found.get("depthwise_kernel"))
    return [found[name].numpy() for name in names]


def _short(name: str) -> str:
    return name.rpartition("/")[2].removesuffix(":0")
