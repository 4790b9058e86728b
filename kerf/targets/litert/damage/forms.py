"""A file from any converter gets the model's names, and a twin that rounds no activation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kerf.core.data import Port
from kerf.core.errors import KerfError
from kerf.nets.net import Net
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.litert.integer.ops import PRODUCTS
from kerf.targets.litert.ports import affine_of
from kerf.targets.signature import SIGNATURE


def named_like(content: bytes, net: Net) -> bytes:
    """Return the file with a `serving_default` whose ports are the net's."""
    file = File(content)
    graph = file.model.subgraphs[0]
    own = next((each for each in file.model.signatureDefs if not each.subgraphIndex), None)
    sides = []
    for side, ports in (("inputs", net.inputs), ("outputs", net.outputs)):
        names = {x.name.decode(): x.tensorIndex for x in getattr(own, side, ())}
        # A converter's own names count up in the model's order, and its tensors may not.
        order = [names[name] for name in sorted(names, key=lambda name: (len(name), name))]
        tensors = _matched(graph, order or [*getattr(graph, side)], names, ports, side)
        sides.append([*map(schema.TensorMapT, (port.name for port in ports), tensors)])
    file.model.signatureDefs = [schema.SignatureDefT(*sides, SIGNATURE, 0)]
    return file.packed()


def _matched(
    graph: Any, tensors: list[int], names: dict[str, int], ports: Sequence[Port], side: str
) -> list[int]:
    def fits(number: int, port: Port) -> bool:
        tensor = graph.tensors[number]
        sizes = (tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature)[1:]
        pairs = zip(sizes, port.shape, strict=False)
        return len(sizes) == len(port.shape) and all(a < 0 or b in (None, a) for a, b in pairs)

    found = {port.name: names[port.name] for port in ports if port.name in names}
    for port in ports:
        free = [found[port.name]] if port.name in found else tensors
        free = [
            x for x in free if fits(x, port) and (port.name in found or x not in found.values())
        ]
        if not free or len(tensors) != len(ports):
            theirs = [tuple(map(int, graph.tensors[x].shape[1:])) for x in tensors]
            raise KerfError(
                f"The file's {side} have the shapes {theirs}, and the model's "
                f"{[each.shape for each in ports]}. Give the model that the file was made from."
            )
        found[port.name] = free[0]
    return [found[port.name] for port in ports]


def float_twin(content: bytes) -> bytes:
    """Return the file with its weights as they are, and floats for its integer activations."""
    file = File(content)
    graph = file.model.subgraphs[0]
    scaled = {number for number, tensor in enumerate(graph.tensors) if affine_of(tensor)[0]}
    live = {number for number in scaled if file.values(graph.tensors[number]) is None}
    constants = set[int]()
    for operator in graph.operators:
        # With an integer kernel, a layer that takes floats would round them itself.
        if (
            live.intersection([*operator.inputs, *operator.outputs])
            or file.name(operator) in PRODUCTS
        ):
            constants |= scaled.intersection(operator.inputs) - live
            if file.name(operator) in ("QUANTIZE", "DEQUANTIZE"):
                file.become(operator, "CAST", [*operator.inputs])
    for number in constants | live:
        tensor = graph.tensors[number]
        if (values := file.values(tensor)) is not None:
            numbers, shape = tensor.quantization, [1] * max(values.ndim, 1)
            shape[numbers.quantizedDimension if values.ndim > 1 else 0] = -1
            floats = (values - numbers.zeroPoint.reshape(shape)) * numbers.scale.reshape(shape)
            tensor.buffer = len(file.model.buffers)
            file.model.buffers.append(schema.BufferT(floats.astype("<f4").ravel().view(np.uint8)))
        tensor.type, tensor.quantization = Type.FLOAT32, None
    return file.packed()
