"""The fused LSTM op gets int8 weights, integer states and an int16 cell."""

import math
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.litert.integer.support import Affine, RuntimeSupport
from kerf.targets.litert.integer.weights import ScaleMatcher, with_room

_KERNEL, _RECURRENT, _BIAS, _STATE, CELL = 1, 5, 12, 18, 19
"""These are places among the op's inputs. The first three are followed by the other gates'."""
_CELL_BITS = (3, 6)
"""Below a range of 2^3 the cell would saturate before tanh does, and no kernel takes over 2^6."""


def to_integers(
    file: File,
    graph: Any,
    operator: Any,
    matcher: ScaleMatcher,
    support: RuntimeSupport,
    output: Affine,
    cell: tuple[float, float],
) -> None:
    """The op's input is already an integer. `cell` is the range of the cell after the last step."""
    inputs, tensors = operator.inputs, graph.tensors
    input_scale, (bias_type, largest) = tensors[inputs[0]].quantization.scale[0], support.bias

    def floats(place: int) -> Any:
        return file.constant(tensors[inputs[place]])

    def swap(place: int, kind: int, scale: Any, zero_point: int = 0, values: Any = None) -> None:
        like = tensors[inputs[place]]
        inputs[place] = file.add_tensor(graph, like, kind, scale, zero_point, values=values)
        tensors[inputs[place]].isVariable = values is None

    for gate in range(4):
        bias = floats(_BIAS + gate).astype(float)
        kernel, recurrent = (matcher.whole(floats(at + gate), 0) for at in (_KERNEL, _RECURRENT))
        kernel = with_room(kernel, np.abs(bias) / (input_scale * largest))
        swap(_KERNEL + gate, Type.INT8, kernel.scales, values=kernel.values)
        swap(_RECURRENT + gate, Type.INT8, recurrent.scales, values=recurrent.values)
        scale = input_scale * kernel.scales
        swap(_BIAS + gate, bias_type, scale, values=np.rint(bias / scale))
    # Earlier steps may go further than the last, so the cell gets twice the room.
    bits = np.clip(math.ceil(math.log2(2 * max(-cell[0], cell[1], 1))), *_CELL_BITS)
    swap(_STATE, support.type, *output)
    swap(CELL, Type.INT16, 2.0 ** (bits - 15))
    # These empty tensors carry the scales of the four gates' sums, and of the hidden state.
    empty = schema.TensorT([0])
    operator.intermediates = [file.add_tensor(graph, empty, Type.INT16, 2.0**-12) for _ in range(4)]
    operator.intermediates.append(file.add_tensor(graph, empty, support.type, *output))
