"""A KerasHub causal model of a known family is rebuilt from its named weights.

Each layer is named after its path in the original. The families differ in little but those names.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import layers

from kerf.core.errors import KerfError
from kerf.nets.checks import differ
from kerf.nets.hub.tasks import hub_classes
from kerf.nets.language.attention import CausalAttention, Positions
from kerf.nets.lora import without_lora
from kerf.nets.net import Net, Origin
from kerf.nets.tree import join, name_for, own_weights
from kerf.utils.arrays import Array

FAMILIES = ("Llama", "Llama3", "Qwen", "Qwen3", "Gemma", "Gemma3", "GPT2")
_PARTS = {
    "attention": "_self_attention_layer attention",
    "before_attention": "_self_attention_layernorm _self_attention_layer_norm pre_attention_norm",
    "after_attention": "post_attention_norm",
    "before_feedforward": "_feedforward_layernorm _feedforward_layer_norm pre_ffw_norm",
    "after_feedforward": "post_ffw_norm",
    "gate": "_feedforward_gate_dense gating_ffw",
    "up": "_feedforward_intermediate_dense gating_ffw_2",
    "down": "_feedforward_output_dense ffw_linear",
    "rotary": "rotary_embedding_layer rope_layer",
    "query_norm": "_query_dense_layer_norm query_norm",
    "key_norm": "_key_dense_layer_norm key_norm",
    **{role: f"_{role}_dense {role}_dense" for role in ("query", "key", "value", "output")},
}
"""These are the attributes under which the families keep each part."""


def _check_family(name: str) -> None:
    if name not in FAMILIES:
        raise KerfError(
            f"The model is {name}, and a model that generates on a device is a KerasHub causal "
            f"language model of one of these families: {', '.join(FAMILIES)}."
        )


def family_of(model: Any) -> str:
    is_causal = "CausalLM" in hub_classes(model)
    name = type(model.backbone).__name__.removesuffix("Backbone") if is_causal else ""
    _check_family(name or ("a built-in net" if model is None else f"a {type(model).__name__}"))
    if getattr(model.backbone, "vision_encoder", None) is not None:
        _check_family(f"{name} with a vision encoder")
    return name


def rebuilt(net: Net, inputs: Sequence[Array]) -> Net:
    """Return a float32 copy that gives the same logits on these inputs."""
    builder = _Builder(net)
    result = builder.run()
    real = inputs[[port.name for port in net.inputs].index("padding_mask")].astype(bool)
    (ours,), (theirs,) = (
        [np.asarray(x, "f4")[real] for x in each(inputs)] for each in (result, net)
    )
    is_near = np.abs(ours - theirs).mean() < 0.05 * theirs.std()
    if not is_near if "16" in net.model.backbone.compute_dtype else differ(theirs, ours):
        raise KerfError(
            f"{net.model.name!r} computes something that the usual {builder.family} model doesn't, "
            "so Kerf can't give it a cache. --deploy litert takes it as it is."
        )
    return result


def _part(owner: Any, role: str) -> Any:
    found = (getattr(owner, name, None) for name in _PARTS[role].split())
    return next((layer for layer in found if layer is not None), None)


class _Builder:
    def __init__(self, net: Net) -> None:
        self._net, self.family = net, family_of(net.model)
        self._paths = {id(layer): path for path, layer in net.layers.items()}
        self._copies: list[tuple[Any, Any]] = []
        self._is_gemma = self.family.startswith("Gemma")

    def run(self) -> Net:
        net, backbone = self._net, self._net.model.backbone
        given = {x.name: keras.Input(x.shape, dtype=x.dtype, name=x.name) for x in net.inputs}
        table = self._copy(backbone.token_embedding, layers.ReversibleEmbedding)
        x = table(given["token_ids"])
        if self._is_gemma:
            x = layers.Rescaling(backbone.hidden_dim**0.5, name="embedding_scale")(x)
        if positions := getattr(backbone, "position_embedding", None):
            places = layers.Embedding(*positions.weights[0].shape, name=self._name(positions))
            self._copies.append((places, positions))
            counted = Positions(name="positions")(given["token_ids"])
            x = layers.Add(name="embeddings_add")([x, places(counted)])
        for block in backbone.transformer_layers:
            x = self._block(block, x, given["padding_mask"])
        logits = table(self._normalised(backbone.layer_norm, x), reverse=True)
        inputs = keras.tree.map_structure([*given.values()].__getitem__, net.structure)
        outputs = tuple(replace(port, dtype="float32") for port in net.outputs)
        model = keras.Model(inputs, logits, name=net.model.name)
        return self._filled(replace(net, model=model, outputs=outputs))

    def _block(self, block: Any, x: Any, real: Any) -> Any:
        own, attention = self._name(block), _part(block, "attention")
        normal = self._normalised(_part(block, "before_attention"), x)
        query, key, value = (
            self._copy(_part(attention, y))(normal) for y in ("query", "key", "value")
        )
        query = self._normalised(_part(attention, "query_norm"), query)
        key = self._normalised(_part(attention, "key_norm"), key)
        heads = self._attention(attention, query.shape[-1])(query, key, value, real)
        branch = self._copy(_part(attention, "output"))(heads)
        branch = self._normalised(_part(block, "after_attention"), branch)
        x = layers.Add(name=f"{own}..attention_add")([x, branch])
        normal = self._normalised(_part(block, "before_feedforward"), x)
        gate, up = _part(block, "gate"), _part(block, "up")
        if self._is_gemma or gate is None:
            hidden = keras.ops.gelu(self._copy(gate or up)(normal), approximate=True)
        else:
            hidden = layers.Activation("silu", name=f"{own}..silu")(self._copy(gate)(normal))
        if gate is not None:
            hidden = layers.Multiply(name=f"{own}..gated")([hidden, self._copy(up)(normal)])
        branch = self._copy(_part(block, "down"))(hidden)
        branch = self._normalised(_part(block, "after_feedforward"), branch)
        return layers.Add(name=f"{own}..feedforward_add")([x, branch])

    def _attention(self, layer: Any, width: int) -> CausalAttention:
        rotary, scaled_by = _part(layer, "rotary"), width
        if not getattr(layer, "query_head_dim_normalize", True):
            scaled_by = layer.hidden_dim // layer.num_query_heads
        slides = getattr(layer, "use_sliding_window_attention", True)
        return CausalAttention(
            scaled_by**-0.5,
            () if rotary is None else np.asarray(rotary._get_inverse_freq(width)).tolist(),
            getattr(layer, "sliding_window_size", None) if slides else None,
            getattr(layer, "logit_soft_cap", None),
            name=self._name(layer),
        )

    def _normalised(self, norm: Any, x: Any) -> Any:
        if norm is None:
            return x
        if isinstance(norm, layers.LayerNormalization):
            return self._copy(norm)(x)
        stock = layers.RMSNormalization(epsilon=norm.epsilon, name=self._name(norm))
        self._copies.append((stock, norm))
        return stock(x)

    def _copy(self, layer: Any, kind: Any = None) -> Any:
        if layer.quantization_mode:
            raise KerfError(f"Keras has quantized {layer.name!r}. Bring the float model.")
        config = without_lora(layer.get_config(), True) | {"name": self._name(layer), "dtype": None}
        config |= {"activation": None} if "activation" in config else {}
        config |= {x: "zeros" for x in config if x.endswith("_initializer")}
        self._copies.append((copy := (kind or type(layer)).from_config(config), layer))
        return copy

    def _name(self, layer: Any) -> str:
        return name_for(self._paths[id(layer)])

    def _filled(self, result: Net) -> Net:
        """A layer with LoRA gives its kernel with the term added. Gemma's norms count from 1."""
        paths = {id(weight): path for path, weight in result.weights.items()}
        sources, offsets = {}, {}
        for copy, layer in self._copies:
            theirs = own_weights(layer)
            for name, weight in own_weights(copy).items():
                name, path = name if name in theirs else next(iter(theirs)), paths[id(weight)]
                sources[path] = join(self._paths[id(layer)], name)
                if self._is_gemma and isinstance(copy, layers.RMSNormalization):
                    offsets[path] = 1.0
                values = keras.ops.cast(getattr(layer, name), "float32")
                weight.assign(values + offsets[path] if path in offsets else values)
        return replace(result, origin=Origin(self._net, sources, {}, offsets=offsets))
