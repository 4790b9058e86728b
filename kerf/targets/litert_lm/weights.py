"""A kernel is stored once, in the widths that the engine's kernels read.

Those are 8, 4 and 2 bits. A weight of 6 bits is `4 high + low + 2`, in two tensors of 4 and 2.
"""

from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kerf.core.errors import ExportError
from kerf.core.quantized import Integers, bits_used, fits_nibbles
from kerf.nets.kernels import Kernel
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.litert_lm import LEAST_GROUP, stored_bits
from kerf.utils.arrays import Array

SIX_BIT_OFFSET = 2.0
_BITS = {Type.INT8: 8, Type.INT4: 4, Type.INT2: 2}


class Plane(NamedTuple):
    """This is a buffer of (outputs, inputs), with a scale for each row or a buffer of groups'."""

    kind: int
    shape: tuple[int, ...]
    buffer: int
    scales: Array | None = None
    group_scales: int = 0

    def tensor(self, graph: Any) -> int:
        tensor = schema.TensorT(list(self.shape), self.kind, self.buffer)
        if self.scales is not None:
            numbers = tensor.quantization = schema.QuantizationParametersT()
            if self.group_scales:
                halves = schema.TensorT(list(self.scales.shape), Type.FLOAT16, self.group_scales)
                graph.tensors.append(halves)
                size = self.shape[1] // self.scales.shape[1]
                numbers.detailsType = schema.QuantizationDetails.BlockwiseQuantization
                numbers.details = schema.BlockwiseQuantizationT(len(graph.tensors) - 1, -1, size)
            else:
                numbers.scale, numbers.zeroPoint = self.scales, np.zeros(self.shape[0], np.int64)
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1


class StoredKernel(NamedTuple):
    name: str
    planes: list[Plane]
    factors: Array | None = None
    """With two planes, their sum and the offset are multiplied by these, one for each row."""


def stored(file: File, kernel: Kernel, form: Integers | None) -> StoredKernel:
    def rows(values: Array) -> Array:
        return np.ascontiguousarray(kernel.to_matrix(values.reshape(kernel.variable.shape))[0].T)

    def buffer(values: Array) -> int:
        file.model.buffers.append(schema.BufferT(values.ravel().view(np.uint8)))
        return len(file.model.buffers) - 1

    def plane(values: Array, kind: int, scales: Array) -> Plane:
        return Plane(kind, values.shape, buffer(_packed(values, _BITS[kind])), scales)

    if form is None:
        floats = rows(kernel.variable.numpy())
        return StoredKernel("float32", [Plane(Type.FLOAT32, floats.shape, buffer(floats))])
    values = rows(form.values)
    groups = max(form.scales.size // len(values), 1)
    scales = rows(np.broadcast_to(form.scales, form.values.shape))[:, :: values.shape[1] // groups]
    if groups > 1:
        if not fits_nibbles(values) or values.shape[1] // groups % LEAST_GROUP:
            raise ExportError(f"groups of {kernel.name} must have 4 bits, and 32 or more weights")
        halves = np.maximum(scales, np.finfo(np.float16).tiny).astype(np.float16)
        grouped = plane(values, Type.INT4, halves)._replace(group_scales=buffer(halves))
        return StoredKernel("int4 groups", [grouped])
    bits, scales = (
        stored_bits(bits_used(values), values.shape[1]),
        np.array(scales[:, 0], np.float32),
    )
    if bits != 6:
        return StoredKernel(
            f"int{bits}", [plane(values, Type.INT4 if bits < 8 else Type.INT8, scales)]
        )
    ones = np.ones(len(values), np.float32)
    planes = [plane(values >> 2, Type.INT4, 4 * ones), plane((values & 3) - 2, Type.INT2, ones)]
    return StoredKernel("int6", planes, scales)


def _packed(values: Array, bits: int) -> Array:
    """The first value of a byte is in its lowest bits."""
    parts = values.view(np.uint8).reshape(-1, 8 // bits) & np.uint8(2**bits - 1)
    packed = parts[:, 0].copy()
    for place in range(1, parts.shape[1]):
        packed |= parts[:, place] << np.uint8(place * bits)
    return packed
