"""This module finds the rule for an operation, and takes users' rules for their own layers."""

from collections.abc import Mapping
from typing import Any

import keras

from kerf.core.errors import KerfError
from kerf.nets.channels import attention_rules, elementwise_rules, shape_rules, weight_rules
from kerf.nets.channels.trace import Channels, Rule, Site, UnsupportedError
from kerf.nets.kernels import is_altered
from kerf.nets.language.attention import CausalAttention

_STOCK = attention_rules.RULES | elementwise_rules.RULES | shape_rules.RULES | weight_rules.RULES
_REGISTERED: dict[type, Rule] = {CausalAttention: attention_rules.causal_attention}


def rule_for(operation: Any) -> Rule | None:
    """Return the rule for the operation's very class, since a subclass may compute anything."""
    kind = type(operation)
    if kind in _REGISTERED:
        return _REGISTERED[kind]
    stock = kind.__module__.startswith("keras.") and not is_altered(operation)
    return _STOCK.get(kind.__name__) if stock else None


def register_layer(
    layer_class: type,
    *,
    inputs: Mapping[str, int] | None = None,
    outputs: Mapping[str, int] | None = None,
    width: str | None = None,
) -> None:
    """Tell `channel-pruned` how your own layer treats the last axis of its one input.

    Without `outputs`, the layer treats each channel by itself and passes it on. With them, it sums
    over its input channels to make new ones, as a Dense layer does.

    Args:
        layer_class: The layer's class.
        inputs: For each weight that runs along the input channels, its attribute name and axis.
        outputs: The same, for the weights that run along new output channels.
        width: The constructor argument that gives the number of output channels, if there is one.
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, keras.Layer)):
        raise KerfError(f"register_layer takes a subclass of keras.Layer; got {layer_class!r}.")
    if outputs and not (inputs and width):
        raise KerfError("A layer with outputs needs inputs and width too, so that it can be cut.")
    reading, making = dict(inputs or {}), dict(outputs or {})

    def rule(site: Site) -> Channels:
        def weight(name: str) -> Any:
            if not hasattr(site.op, name):
                raise KerfError(
                    f"register_layer names the weight {name!r}, and {layer_class.__name__} has no "
                    "such attribute."
                )
            return getattr(site.op, name)

        if (len(site.tensors) > 1 and "mask" not in site.kwargs) or len(site.step.outputs) > 1:
            raise UnsupportedError("a registered layer has one input and one output")
        numbers = site.along(-1)
        for name, axis in reading.items():
            site.cut(weight(name), axis, numbers, summed=bool(making))
        if making:
            numbers = site.produce(site.output_shape[-1])
        for name, axis in making.items():
            site.cut(weight(name), axis, numbers)
        if width:
            site.resize(**{width: numbers})
        return site.output(-1, numbers)

    _REGISTERED[layer_class] = rule
