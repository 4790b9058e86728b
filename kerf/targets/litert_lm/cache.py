"""Attention writes its keys and values into the engine's cache, and reads all that is there."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kerf.nets.language.attention import MASKED
from kerf.targets.litert.integer.flatbuffer import Type
from kerf.targets.litert_lm.ops import Ops


class CachedAttention:
    def __init__(self, ops: Ops, positions: int, mask: int) -> None:
        self._ops, self._positions, self._mask = ops, positions, mask
        self._shared: dict[Hashable, Any] = {}
        self.inputs: dict[str, int] = {}
        self.outputs: dict[str, int] = {}

    def __call__(self, layer: Any, query: int, key: int, value: int) -> int:
        """Each tensor is (tokens, heads, width), and so is the result."""
        ops, number = self._ops, len(self.inputs) // 2
        (_, heads, width), shared = ops.shape(query), ops.shape(key)[1]
        if layer.frequencies.size:
            query, key = self._rotated(layer, query, layer.scale), self._rotated(layer, key, 1.0)
        else:
            query = ops.times(query, float(layer.scale))
        keys = self._stored(f"kv_cache_k_{number}", key)
        values = self._stored(f"kv_cache_v_{number}", value)
        # The heads that share a key are further rows of one product.
        rows = ops.reshape(ops.transpose(query, (1, 0, 2)), (1, shared, -1, width))
        shape = [*ops.shape(rows)[:3], ops.shape(keys)[2]]
        scores = ops.op("BATCH_MATMUL", [rows, keys], shape, schema.BatchMatMulOptionsT(adjY=True))
        copies = [self._once(layer.window, lambda: self._within(layer.window))] * (heads // shared)
        mask = self._once((layer.window, len(copies)), lambda: ops.join(copies, 2))
        scores = ops.add(ops.capped(scores, layer.soft_cap), mask)
        weights = ops.op("SOFTMAX", [scores], options=schema.SoftmaxOptionsT(1.0))
        mixed = ops.op(
            "BATCH_MATMUL", [weights, values], ops.shape(rows), schema.BatchMatMulOptionsT()
        )
        return ops.transpose(ops.reshape(mixed, (heads, -1, width)), (1, 0, 2))

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _places(self) -> int:
        def make() -> int:
            return self._ops.reshape(self._ops.op("CAST", [self._positions]), (-1, 1, 1))

        return self._once("places", make)

    def _rotated(self, layer: Any, x: int, factor: float) -> int:
        ops, frequencies = self._ops, layer.frequencies

        def waves() -> list[int]:
            angles = ops.times(self._places(), np.concatenate([-frequencies, frequencies]))
            return [ops.times(ops.op(name, [angles]), float(factor)) for name in ("COS", "SIN")]

        cosines, sines = self._once((frequencies.tobytes(), factor), waves)
        swapped = ops.join(ops.halves(x, -1)[::-1], -1)
        return ops.add(ops.times(x, cosines), ops.times(swapped, sines))

    def _stored(self, name: str, new: int) -> int:
        ops, (_, heads, width) = self._ops, self._ops.shape(new)

        def start() -> int:
            bounds = [self._positions, ops.integers([0]), ops.integers([1])]
            first, zero = ops.op("SLICE", bounds, [1], kind=Type.INT32), ops.integers([0])
            return ops.join([zero, zero, first, zero], 0)

        self.inputs[name] = ops.tensor((1, heads, ops.shape(self._mask)[-1], width))
        update = ops.reshape(ops.transpose(new, (1, 0, 2)), (1, heads, -1, width))
        given = [self.inputs[name], update, self._once("start", start)]
        self.outputs[name] = ops.op("DYNAMIC_UPDATE_SLICE", given)
        return self.outputs[name]

    def _within(self, window: int | None) -> int:
        """Return the engine's mask, with all that lies before the window masked too."""
        ops = self._ops
        if not window:
            return self._mask
        ones = ops.add(ops.op("ZEROS_LIKE", [self._mask]), 1.0)
        theirs = ops.op("CUMSUM", [ones, ops.integers(3)], options=schema.CumsumOptionsT(True))
        behind = ops.binary("SUB", ops.reshape(self._places(), (-1, 1)), theirs)
        outside = ops.op("RELU", [ops.add(behind, 1.0 - window)])
        return ops.add(self._mask, ops.times(outside, MASKED))
