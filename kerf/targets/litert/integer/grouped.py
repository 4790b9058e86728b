"""A dense kernel or an embedding table is found again in the file, with its scales by row."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kerf.core.quantized import Quantized, fits_nibbles
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.utils.arrays import Array

_LEAST_GROUP = 32
"""LiteRT's kernels take groups of 4-bit weights in multiples of this."""
_FEWEST_ROWS = 4
"""Its builtin kernel refuses groups in a layer with fewer outputs."""
_ACTIVATIONS = {
    number: name for name, number in vars(schema.ActivationFunctionType).items() if name.isupper()
}


class Grouped(NamedTuple):
    path: str
    values: Array
    """These are (outputs, inputs), or (tokens, width)."""
    scales: Array
    """These are (rows, groups). Each serves an equal run of its row."""


class KnownKernels:
    """The converter drops names and may fold a factor in, so a kernel is known by its signs."""

    def __init__(self, net: Net, quantized: Quantized) -> None:
        self._by_signs: dict[bytes, list[Grouped]] = {}
        for kernel in find_kernels(net)[0]:
            form = quantized.weights.get(kernel.path)
            if form is None or kernel.layout.shape[0] > 1:
                continue
            values, scales = (
                kernel.to_matrix(np.broadcast_to(each, form.values.shape))[0].T
                for each in (form.values, form.scales)
            )
            groups = form.scales.size // len(values) if form.scales.size > 1 else 1
            size = values.shape[1] // max(groups, 1)
            divides = fits_nibbles(values) and not size % _LEAST_GROUP
            if groups == 1 or (groups > 1 and divides):
                found = Grouped(kernel.path, np.ascontiguousarray(values), scales[:, ::size].copy())
                self._by_signs.setdefault(_signs(found.values), []).append(found)

    def find(self, constant: Array) -> Grouped | None:
        for known in self._by_signs.get(_signs(constant), ()) if constant.ndim == 2 else ():
            # The factor is taken at each row's largest weight, and must hold for the whole row.
            floats = known.values.reshape(*known.scales.shape, -1) * known.scales[..., None]
            floats = floats.reshape(constant.shape)
            peaks, theirs = np.abs(floats).max(axis=1), np.abs(constant).max(axis=1)
            factors = np.divide(theirs, peaks, out=np.ones_like(peaks), where=peaks > 0)[:, None]
            floats *= factors
            floats -= constant
            if (np.abs(floats, out=floats).max(axis=1) <= 1e-4 * theirs).all():
                return known._replace(scales=known.scales * factors)
        return None


def takes_groups(values: Array) -> bool:
    """Tell whether a dense layer's 4-bit kernel can be stored in groups.

    A dynamic layer needs that. With a plain scale for each row, LiteRT's builtin kernel misreads
    a weight of -8 up to release 2.3, and no op version keeps those releases from loading it.
    """
    return values.ndim == 2 and len(values) >= _FEWEST_ROWS


def missing_inputs(values: Array) -> int:
    """Return how many zeros make each row of a kernel long enough to be one group."""
    return int(-values.shape[1] % _LEAST_GROUP)


def unfused(file: File, graph: Any, operator: Any) -> list[Any]:
    """Return a dense layer's activation as an op. Up to LiteRT 2.3, groups skip a fused one."""
    options, result = operator.builtinOptions, int(operator.outputs[0])
    if not options.fusedActivationFunction:
        return []
    name = _ACTIVATIONS[options.fusedActivationFunction]
    operator.outputs = [file.add_tensor(graph, graph.tensors[result], Type.FLOAT32, [])]
    options.fusedActivationFunction = schema.ActivationFunctionType.NONE
    return [file.operator(name, list(operator.outputs), [result])]


def add_rows(file: File, graph: Any, kernel: Grouped, narrow: bool) -> int:
    """Add the tensor, with a scale for each row."""
    like, kind = schema.TensorT(list(kernel.values.shape)), Type.INT4 if narrow else Type.INT8
    return file.add_tensor(graph, like, kind, kernel.scales[:, 0], values=kernel.values)


def add_groups(file: File, graph: Any, kernel: Grouped) -> int:
    """Add the tensor at 4 bits, with a tensor of float16 scales for its groups."""
    like, kind, groups = (
        schema.TensorT(list(kernel.values.shape)),
        Type.INT4,
        kernel.scales.shape[1],
    )
    halves = schema.TensorT(list(kernel.scales.shape), Type.FLOAT16)
    scales = file.append(graph, halves, np.maximum(kernel.scales, np.finfo(np.float16).tiny))
    like.type, like.quantization = kind, schema.QuantizationParametersT()
    like.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    size = kernel.values.shape[1] // groups
    like.quantization.details = schema.BlockwiseQuantizationT(scales, -1, size)
    return file.append(graph, like, kernel.values)


def _signs(matrix: Array) -> bytes:
    content = np.packbits(matrix > 0).tobytes() + repr(matrix.shape).encode()
    return hashlib.sha1(content, usedforsecurity=False).digest()
