"""A dense kernel or an embedding table is found again in the file, with its scales by row."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.litert.integer.weights import ScaleMatcher
from kerf.utils.arrays import Array

_LEAST_GROUP = 32
"""LiteRT's kernels take groups of 4-bit weights in multiples of this."""
_FEWEST_ROWS = 4
"""Its builtin kernel refuses groups in a layer with fewer outputs."""
_ACTIVATIONS = {
    number: name for name, number in vars(schema.ActivationFunctionType).items() if name.isupper()
}


class Grouped(NamedTuple):
    name: bytes
    values: Array
    """These are (outputs, inputs), or (tokens, width)."""
    scales: Array
    """These are (rows, groups). Each serves an equal run of its row."""


def signs_of(matrix: Array) -> bytes:
    """Return a name for a kernel that outlasts any factor that the converter folds into it."""
    content = np.packbits(matrix > 0).tobytes() + repr(matrix.shape).encode()
    return hashlib.sha1(content, usedforsecurity=False).digest()


def grouped(matcher: ScaleMatcher, constant: Array) -> Grouped | None:
    if constant.ndim != 2 or (found := matcher.in_groups(constant, _LEAST_GROUP)) is None:
        return None
    values = found.values.reshape(constant.shape)
    scales = np.resize(found.scales, len(found.values))
    return Grouped(signs_of(values), values, scales.reshape(len(values), -1))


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
    like = schema.TensorT(list(kernel.values.shape))
    kind = Type.INT4
    groups = kernel.scales.shape[1]
    halves = schema.TensorT(list(kernel.scales.shape), Type.FLOAT16)
    scales = file.append(graph, halves, np.maximum(kernel.scales, np.finfo(np.float16).tiny))
    like.type, like.quantization = kind, schema.QuantizationParametersT()
    like.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    size = kernel.values.shape[1] // groups
    like.quantization.details = schema.BlockwiseQuantizationT(scales, -1, size)
    return file.append(graph, like, kernel.values)
