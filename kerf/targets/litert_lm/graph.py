"""A rebuilt language model becomes the two signatures of the engine, which share its weights."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kerf.core.errors import ExportError
from kerf.core.quantized import Quantized
from kerf.core.ranges import LEVELS
from kerf.nets.graph import Step
from kerf.nets.kernels import Kernel, find_kernels
from kerf.nets.language.rotation import block_for
from kerf.nets.net import Net
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.litert_lm.cache import CachedAttention
from kerf.targets.litert_lm.ops import Ops
from kerf.targets.litert_lm.weights import SIX_BIT_OFFSET, StoredKernel, stored

DECODE, PREFILL = "decode", "prefill"
_LARGEST_FILE = 2**31 - 2**24


def model_file(net: Net, quantized: Quantized) -> tuple[bytes, Counter[str]]:
    """Return the .tflite file, and a count of its kernels by type."""
    file, kernels, buffers = File(), find_kernels(net)[0], dict[bytes, int]()
    weights = {k.path: stored(file, k, quantized.weights.get(k.path)) for k in kernels}
    if (size := sum(len(x.data) for x in file.model.buffers[1:])) > _LARGEST_FILE:
        raise ExportError(f"its weights take {size / 1e9:.2f} GB, and a file holds 2.13")
    file.model.subgraphs = []
    for name in (DECODE, PREFILL):
        writer = _Writer(Ops(file, buffers), kernels, weights, quantized)
        sides = writer.run(net, with_logits=name == DECODE)
        _free_lengths(writer.ops.graph, sides, tokens=1 if name == DECODE else -1)
        ports = ([*map(schema.TensorMapT, side, side.values())] for side in sides)
        file.model.signatureDefs.append(
            schema.SignatureDefT(*ports, name, len(file.model.subgraphs))
        )
        file.model.subgraphs.append(writer.ops.graph)
    return file.finished(), Counter(each.name for each in weights.values())


def _free_lengths(graph: Any, sides: Sequence[dict[str, int]], tokens: int) -> None:
    """A cache of a fixed length would make each token cost as much as the last of a full one."""
    for name, number in (port for side in sides for port in side.items()):
        sizes = [*(tensor := graph.tensors[number]).shape]
        own = {"tokens": [1, tokens], "input_pos": [tokens], "mask": [1, 1, tokens, -1]}
        free = own.get(name) or (sizes if name == "logits" else [*sizes[:2], -1, sizes[3]])
        tensor.shapeSignature, tensor.hasRank = free, True


class _Writer:
    """A tensor here has no batch axis: its first runs over the tokens."""

    def __init__(
        self,
        ops: Ops,
        kernels: Sequence[Kernel],
        weights: dict[str, StoredKernel],
        quantized: Quantized,
    ) -> None:
        self.ops, self._weights = ops, weights
        self._in_two_rows = quantized.unrounded.intersection(quantized.weights)
        self._kernels = {id(kernel.variable): kernel for kernel in kernels}
        self._tokens = ops.tensor((1, 1), Type.INT32)
        self._positions, self._mask = ops.tensor((1,), Type.INT32), ops.tensor((1, 1, 1, 1))
        self._attention = CachedAttention(ops, self._positions, self._mask)

    def run(self, net: Net, with_logits: bool) -> list[dict[str, int]]:
        """Return the inputs and the outputs, by name."""
        assert net.graph is not None
        ops = self.ops
        values = dict.fromkeys(net.graph.inputs, ops.reshape(self._tokens, (-1,)))
        for step in net.graph.steps:
            values[step.outputs[0]] = self._step(step, [values[x] for x in step.inputs])
        logits = values[net.graph.outputs[0]]
        inputs = {"tokens": self._tokens, "input_pos": self._positions, "mask": self._mask}
        inputs |= self._attention.inputs
        outputs = (
            {"logits": ops.reshape(logits, (1, -1, ops.shape(logits)[1]))} if with_logits else {}
        )
        outputs |= self._attention.outputs
        ops.keep_only([*outputs.values()])
        ops.graph.inputs = [*inputs.values()]
        for name, number in (*inputs.items(), *((f"new_{x}", y) for x, y in outputs.items())):
            ops.graph.tensors[number].name = name
        return [inputs, outputs]

    def _step(self, step: Step, given: list[int]) -> int:
        ops, layer, x = self.ops, step.operation, given[0]
        kind = type(layer).__name__
        if kind == "ReversibleEmbedding" and step.node.arguments.kwargs.get("reverse"):
            table = layer.embeddings if layer.tie_weights else layer.reverse_embeddings
            return ops.capped(self._product(table, x), layer.logit_soft_cap)
        if kind in ("ReversibleEmbedding", "Embedding"):
            return self._lookup(layer.embeddings, x)
        if kind in ("Dense", "EinsumDense") and layer.activation is keras.activations.linear:
            x, shape = self._product(layer.kernel, x), step.node.outputs[0].shape[2:]
            x = ops.reshape(x, (-1, *shape)) if shape[1:] else x
            return x if layer.bias is None else ops.add(x, layer.bias.numpy())
        if kind in ("RMSNormalization", "LayerNormalization"):
            return self._normalised(layer, x)
        if kind == "Rotation":  # Whatever reads it takes a token's values flat.
            block = block_for(inputs := math.prod(ops.shape(x)[1:]))
            rows = ops.reshape(x, (-1, len(block)))
            given, options = [rows, ops.constant(block), -1], schema.FullyConnectedOptionsT()
            return ops.reshape(ops.op("FULLY_CONNECTED", given, options=options), (-1, inputs))
        if kind == "CausalAttention":
            return self._attention(layer, *given[:3])
        if kind in ("Add", "Multiply") and len(given) == 2:
            return ops.binary(kind[:3].upper(), *given)
        if kind == "Activation" and layer.activation is keras.activations.silu:
            return ops.times(x, ops.op("LOGISTIC", [x]))
        if kind == "Gelu":
            return ops.op("GELU", [x], options=schema.GeluOptionsT(layer.approximate))
        if kind == "Rescaling":
            return ops.add(ops.times(x, np.array(layer.scale)), np.array(layer.offset))
        if kind in ("Positions", "Identity"):
            return self._positions if kind == "Positions" else x
        raise ExportError(f"a graph with a cache has no form for {step.path!r}, which is a {kind}")

    def _normalised(self, layer: Any, x: int) -> int:
        ops, is_centred = self.ops, hasattr(layer, "beta")
        x = ops.binary("SUB", x, ops.reduce("MEAN", x)) if is_centred else x
        power = ops.add(ops.reduce("MEAN", ops.op("SQUARE", [x])), float(layer.epsilon))
        x = ops.times(ops.times(x, ops.op("RSQRT", [power])), layer.weights[0].numpy())
        return ops.add(x, layer.beta.numpy()) if is_centred else x

    def _lookup(self, table: Any, ids: int) -> int:
        ops, kernel = self.ops, self._weights[self._kernels[id(table)].path]
        shape = (*ops.shape(ids), kernel.planes[0].shape[1])
        rows = [
            ops.op("EMBEDDING_LOOKUP", [ids, x.tensor(ops.graph)], shape) for x in kernel.planes
        ]
        if kernel.factors is None:
            return rows[0]
        column = ops.constant(kernel.factors[:, None])
        factors = ops.op("EMBEDDING_LOOKUP", [ids, column], (shape[0], 1))
        return ops.times(ops.add(ops.add(*rows), SIX_BIT_OFFSET), factors)

    def _product(self, weight: Any, x: int) -> int:
        """The engine rounds each row of inputs to 8 bits. A second row can hold what that loses."""
        ops, path = self.ops, self._kernels[id(weight)].path
        kernel, twice = self._weights[path], path in self._in_two_rows
        outputs, inputs = kernel.planes[0].shape
        x = ops.reshape(x, (-1, inputs)) if ops.shape(x)[2:] else x
        if twice:  # These are the engine's own levels, so it keeps the first row as it is.
            span = ops.binary("SUB", ops.reduce("REDUCE_MAX", x), ops.reduce("REDUCE_MIN", x))
            step = ops.add(ops.times(span, 1 / LEVELS), 1e-12)
            rounded = ops.times(ops.op("ROUND", [ops.binary("DIV", x, step)]), step)
            x = ops.reshape(ops.join([rounded, ops.binary("SUB", x, rounded)], 1), (-1, inputs))
        options = schema.FullyConnectedOptionsT(asymmetricQuantizeInputs=True)
        y, *low = (
            ops.op(
                "FULLY_CONNECTED",
                [x, plane.tensor(ops.graph), -1],
                (ops.shape(x)[0], outputs),
                options,
            )
            for plane in kernel.planes
        )
        if kernel.factors is not None:
            offset = ops.times(ops.reduce("SUM", x), SIX_BIT_OFFSET)
            y = ops.times(ops.add(ops.add(y, low[0]), offset), kernel.factors)
        return ops.add(*ops.halves(ops.reshape(y, (-1, 2 * outputs)), 1)) if twice else y
