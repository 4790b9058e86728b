"""These tables say what TFLite Micro runs, and a model that needs more is refused by its layer."""

import re
from collections.abc import Iterable
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from kerf.core.errors import ExportError
from kerf.nets.net import Net
from kerf.targets.litert.integer import ops
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.litert.integer.support import RuntimeSupport
from kerf.targets.micro.tracing import SCOPE, operations

_KERNELS = """
Abs Add AddN ArgMax ArgMin AssignVariable AveragePool2D BatchMatMul BatchToSpaceNd BroadcastArgs
BroadcastTo CallOnce Cast Ceil Concatenation Conv2D Cos CumSum DepthToSpace DepthwiseConv2D
Dequantize Div DynamicUpdateSlice Elu EmbeddingLookup Equal Exp ExpandDims Fill Floor FloorDiv
FloorMod FullyConnected Gather GatherNd Greater GreaterEqual HardSwish If L2Normalization L2Pool2D
LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr Logistic MaxPool2D Maximum
Mean Minimum MirrorPad Mul Neg NotEqual Pack Pad PadV2 Prelu Quantize ReadVariable ReduceAll
ReduceMax ReduceMin Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor ReverseV2 Round Rsqrt
SelectV2 Shape Sin Slice Softmax SpaceToBatchNd SpaceToDepth Split SplitV Sqrt Square
SquaredDifference Squeeze StridedSlice Sub Sum Svdf Tanh Transpose TransposeConv
UnidirectionalSequenceLSTM Unpack VarHandle While ZerosLike
"""
_METHODS = {name.upper(): f"Add{name}" for name in _KERNELS.split()}
_ONLY_8_BITS = frozenset(
    {
        "BATCH_TO_SPACE_ND",
        "GATHER",
        "MIRROR_PAD",
        "REDUCE_MAX",
        "REDUCE_MIN",
        "RESIZE_BILINEAR",
        "SPACE_TO_BATCH_ND",
    }
)
_MOST_NAMED = 4
_MOST_JOINED = 10
"""TFLite Micro's CONCATENATION takes no more inputs than this."""


def support(activation_bits: int, nibbles: bool) -> RuntimeSupport:
    return RuntimeSupport(
        activation_bits,
        integer_io=True,
        nibbles=RuntimeSupport.nibbles - {"DEQUANTIZE"} if nibbles else frozenset(),
        one_dense_scale=True,
        embedded=True,
        only_8_bits=ops.ONLY_8_BITS | _ONLY_8_BITS,
        keep_their_scale=frozenset({"RELU6"}),
    )


def resolver_method(op: str) -> str | None:
    """Return the method of MicroMutableOpResolver that adds the op, if the op is there at all."""
    return _METHODS.get(op.replace("_", ""))


def check_ports(net: Net) -> None:
    for port in (*net.inputs, *net.outputs):
        if port.is_text:
            raise ExportError(
                f"TFLite Micro takes no text, and {port.name!r} is text. Look the words up before "
                "the model"
            )
    for port in net.inputs:
        if None in port.shape:
            raise ExportError(
                f"TFLite Micro needs fixed shapes, and {port.name!r} has the shape {port.shape}. "
                "Give the model's Input every size"
            )


def adapted(file: File) -> File:
    """Give some ops an equal form, which is the only one that TFLite Micro has."""
    for graph in file.model.subgraphs:
        for operator in graph.operators:
            name, inputs = file.name(operator), [graph.tensors[t] for t in operator.inputs]
            if name == "SELECT" and len({tuple(tensor.shape) for tensor in inputs}) == 1:
                operator.opcodeIndex = file.code("SELECT_V2")
            elif name == "GATHER" and (places := file.values(inputs[1])) is not None:
                narrow = file.append(graph, schema.TensorT(inputs[1].shape, Type.INT32), places)
                operator.inputs = [operator.inputs[0], narrow]
    return file


def split_concatenations(file: File) -> File:
    """Join too many tensors in steps. In an integer file, each step has the whole's scale."""
    for graph in file.model.subgraphs:
        operators = []
        for operator in graph.operators:
            while file.name(operator) == "CONCATENATION" and len(operator.inputs) > _MOST_JOINED:
                count = min(_MOST_JOINED, len(operator.inputs) - _MOST_JOINED + 1)
                operators.append(step := _first_joined(file, graph, operator, count))
                operator.inputs = [*step.outputs, *operator.inputs[count:]]
            operators.append(operator)
        graph.operators = operators
    return file


def _first_joined(file: File, graph: Any, operator: Any, count: int) -> Any:
    """Return the op that joins only the first of a concatenation's inputs."""
    axis, inputs = operator.builtinOptions.axis, list(operator.inputs[:count])
    size = sum(graph.tensors[tensor].shape[axis] for tensor in inputs)
    outputs = [file.add_part(graph, operator.outputs[0], axis, size)]
    return file.operator("CONCATENATION", inputs, outputs, schema.ConcatenationOptionsT(axis))


def check_operators(file: File, net: Net) -> None:
    """The file is the converter's own, whose tensors are named after the layers that make them."""
    missing: dict[str, list[str]] = {}
    for graph in file.model.subgraphs:
        for operator in graph.operators:
            if not resolver_method(name := file.name(operator)):
                outputs = (graph.tensors[tensor].name.decode() for tensor in operator.outputs)
                missing.setdefault(name, []).extend(outputs)
    if missing:
        raise refusal(net, missing, " ".join(x for names in missing.values() for x in names))


def refusal(net: Net, names: Iterable[str], scopes: str) -> ExportError:
    """Name the innermost layer of each of TensorFlow's names in this text."""
    places = re.findall(rf"{SCOPE}(\d+)x(?![^\s;]*{SCOPE})", scopes)
    found = [operations(net)[place] for place in sorted(set(map(int, places)))]
    titles = [f"{path} ({type(each).__name__})" for path, each in found[:_MOST_NAMED]]
    titles += [f"{len(found) - len(titles)} more"] if len(found) > len(titles) else []
    return ExportError(
        f"TFLite Micro has no kernel for {', '.join(names)}, which is needed by "
        f"{', '.join(titles) or 'the model'}. Replace that, or choose --deploy litert"
    )
