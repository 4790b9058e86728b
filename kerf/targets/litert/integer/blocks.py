"""A kernel whose zeros come in blocks is stored for the sparse op, which skips them."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kerf.targets.litert import LiteRT
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.litert.integer.weights import IntegerKernel
from kerf.utils.arrays import Array

_BLOCKS = LiteRT.fast_blocks


def as_blocks(values: Array) -> Array:
    """Return a matrix of (outputs, inputs) as (outputs, blocks, 16), padded with zeros."""
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % _BLOCKS.inputs)])
    return padded.reshape(len(values), -1, _BLOCKS.inputs)


def is_worth_skipping(values: Array) -> bool:
    kept = as_blocks(values).any(axis=2)
    # The kernel counts a row's blocks in one byte, and past that it answers wrongly.
    fits = values.shape[1] <= _BLOCKS.most_inputs and kept.sum(axis=1).max() < 256
    return bool(fits and 0 < kept.mean() <= 1 - _BLOCKS.least_sparsity)


def add_kernel(file: File, graph: Any, kernel: IntegerKernel) -> int:
    """Add the tensor in compressed rows: the blocks that are not zero, and their columns."""
    blocks = as_blocks(kernel.values)
    kept, (outputs, count, size) = blocks.any(axis=2), blocks.shape
    like = schema.TensorT([outputs, count * size])
    added = file.add_tensor(graph, like, Type.INT8, kernel.scales, values=blocks[kept])
    starts = np.concatenate([[0], np.cumsum(kept.sum(axis=1))]).astype(np.int32)
    axis, kinds = schema.DimensionMetadataT, schema.SparseIndexVector
    columns = axis(schema.DimensionType.SPARSE_CSR)
    columns.arraySegmentsType = kinds.Int32Vector
    columns.arraySegments = schema.Int32VectorT(starts)
    places = schema.Uint8VectorT(np.nonzero(kept)[1].astype(np.uint8))
    columns.arrayIndicesType, columns.arrayIndices = kinds.Uint8Vector, places
    axes = [axis(denseSize=outputs), columns, axis(denseSize=size)]
    graph.tensors[added].sparsity = schema.SparsityParametersT([0, 1, 2], [1], axes)
    return added
