"""This module merges a LoRA layer's low-rank term into its kernel, so that it is a plain layer."""

from typing import Any

from kerf.nets.configs import entries
from kerf.nets.tree import join, layers_by_path

_ARGUMENTS = ("lora_rank", "lora_alpha")


def is_mergeable(layer: Any) -> bool:
    """Tell whether the layer uses LoRA on a float kernel. An integer one can't take the term."""
    return getattr(layer, "lora_enabled", False) and not layer.quantization_mode


def without_lora(config: dict[str, Any], outermost: bool) -> dict[str, Any]:
    """Take LoRA out of the configs of the stock layers inside, and perhaps out of this one."""
    stock = (e["config"] for e in entries(config) if e.get("module") == "keras.layers")
    for each in [*stock, *[config] * outermost]:
        if isinstance(each, dict) and "_from_" not in str(each.get("dtype")):  # As int8_from_...
            for name in _ARGUMENTS:
                each.pop(name, None)
    return config


def merged_weights(source: Any, target: Any) -> dict[str, Any]:
    """Return by path W + (alpha / rank) A B, for the layers that use LoRA in `source` alone."""
    merged, plain = {}, layers_by_path(target)
    for path, layer in layers_by_path(source).items():
        if is_mergeable(layer) and path in plain and not is_mergeable(plain[path]):
            name = "embeddings" if hasattr(layer, "embeddings") else "kernel"
            merged[join(path, name)] = getattr(layer, name)  # Keras's property adds the term.
    return merged
