"""Each op is stamped with the version that its types need, and the file with its oldest runtime.

The numbers are those of LiteRT's op_version.cc and runtime_version.cc. Where those would let a
runtime load a file that it then answers wrongly, the op gets the first version that is safe.
`python -m benchmarks runtimes` checks them against the released runtimes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ai_edge_litert import schema_py_generated as schema

Type = schema.TensorType
METADATA = "min_runtime_version"
_LITERT = {(2, 18): "1.0", (2, 19): "1.1", (2, 21): "2.1", (2, 22): "2.3"}
"""These are the first releases of LiteRT that run what each TensorFlow Lite does."""


class Need(NamedTuple):
    version: int
    runtime: tuple[int, int]
    """This is the first TensorFlow Lite that has the version."""


_ANY = Need(1, (1, 5))
_USUAL = Need(2, (1, 14))

# fmt: off
_BY_TYPE: dict[str, tuple[Need, Need]] = {
    "ABS": (Need(2, (2, 4)), Need(3, (2, 5))),
    "BATCH_MATMUL": (Need(2, (2, 3)), Need(3, (2, 4))),
    "BROADCAST_TO": (Need(3, (2, 5)), Need(3, (2, 5))),
    "CONV_2D": (Need(3, (1, 14)), Need(8, (2, 15))),
    "DEPTHWISE_CONV_2D": (Need(3, (1, 14)), Need(5, (2, 3))),
    "DEPTH_TO_SPACE": (Need(2, (2, 5)), _ANY),
    "FULLY_CONNECTED": (Need(4, (1, 14)), Need(11, (2, 15))),
    "GELU": (Need(2, (2, 9)), _ANY),
    "LEAKY_RELU": (_ANY, Need(2, (2, 3))),
    "MIRROR_PAD": (Need(2, (2, 3)), Need(3, (2, 12))),
    "RELU": (Need(2, (2, 1)), Need(3, (2, 5))),
    "REVERSE_V2": (Need(3, (2, 5)), _ANY),
    "SPLIT_V": (Need(2, (2, 3)), _ANY),
    "SUM": (Need(2, (1, 15)), _ANY),
    "TILE": (Need(3, (2, 8)), _ANY),
    "TRANSPOSE_CONV": (Need(2, (2, 2)), Need(2, (2, 3))),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (_ANY, Need(5, (2, 13))),
    **{
        name: (_USUAL, wide)
        for wide, names in {
            _ANY: "ARG_MAX ARG_MIN SPACE_TO_DEPTH STRIDED_SLICE",
            Need(3, (1, 15)): "DEQUANTIZE",
            Need(3, (2, 3)): "AVERAGE_POOL_2D CONCATENATION LOGISTIC MAX_POOL_2D PACK SOFTMAX TANH",
            Need(3, (2, 4)): "ADD MEAN PAD",
            Need(3, (2, 5)): "REDUCE_MAX REDUCE_MIN RELU6",
            Need(4, (2, 3)): "MAXIMUM MINIMUM MUL SPLIT UNPACK",
            Need(4, (2, 4)): "GATHER RESIZE_NEAREST_NEIGHBOR SLICE",
            Need(4, (2, 5)): "RESIZE_BILINEAR",
            Need(4, (2, 12)): "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND",
            Need(5, (2, 4)): "SUB TRANSPOSE",
        }.items()
        for name in names.split()
    },
}
"""These are for int8 and for int16 activations."""
# fmt: on
_DATA = {"SPLIT": 1, "TRANSPOSE_CONV": 2}
"""These ops have their activations at another place than the first."""


def needs(name: str, inputs: Sequence[Any], output: Any) -> list[Need]:
    """Return what an op's integers ask for. The converter has stamped what its options do."""
    if not any(_is_quantized(tensor) for tensor in (*inputs, output)):
        return []
    data = inputs[_DATA.get(name, 0)] if inputs else None
    found = [_ANY]
    if data is not None and data.type in (Type.INT8, Type.INT16) and name in _BY_TYPE:
        found.append(_BY_TYPE[name][data.type == Type.INT16])
    if name == "QUANTIZE":
        found.append(Need(2, (1, 15)) if output.type == Type.INT16 else Need(1, (1, 14)))
    elif name == "MUL" and output.type == Type.INT8:
        first, second, result = (tensor.quantization.scale[0] for tensor in (*inputs, output))
        found += [Need(3, (1, 15))] if first * second >= result else []
    elif name == "DEQUANTIZE":
        found += [Need(5, (2, 7))] if _has_many_scales(inputs[0]) else []
        found += [Need(6, (2, 18))] if inputs[0].type == Type.INT4 else []
    elif name in ("CONV_2D", "DEPTHWISE_CONV_2D") and inputs[1].type == Type.INT4:
        found.append(Need(7, (2, 11)))
    elif name == "CONV_2D" and inputs[0].type == Type.FLOAT32 and inputs[1].type == Type.INT8:
        found.append(Need(5, (2, 3)) if _has_many_scales(inputs[1]) else _USUAL)
    elif name == "EMBEDDING_LOOKUP" and inputs[1].type != Type.FLOAT32:
        found.append(Need(5, (2, 22)) if inputs[1].quantization.details else Need(4, (2, 18)))
    elif name == "FULLY_CONNECTED" and inputs[1].type in (Type.INT4, Type.INT8):
        found += _dense(inputs[0], inputs[1])
    return found


def _dense(data: Any, kernel: Any) -> list[Need]:
    hybrid, narrow = data.type == Type.FLOAT32, kernel.type == Type.INT4
    if kernel.quantization.details:
        return [Need(14, (2, 21))]  # Up to LiteRT 1.2, version 13 loads groups and ignores them.
    found = [Need(9, (2, 3))] if hybrid else [Need(10, (2, 11))] * narrow
    # An older runtime takes the first channel's scale for all of them, and says nothing.
    return found + [Need(12, (2, 19) if narrow else (2, 17))] * _has_many_scales(kernel)


def _is_quantized(tensor: Any) -> bool:
    numbers = tensor and tensor.quantization
    return bool(numbers and (numbers.scale is not None or numbers.details))


def _has_many_scales(tensor: Any) -> bool:
    scales = tensor.quantization and tensor.quantization.scale
    return scales is not None and len(scales) > 1


def runtime_from(content: bytes) -> tuple[int, int]:
    """Read the metadata's entry, such as 1.14.0 and then zeros."""
    major, minor, *_ = content.rstrip(b"\0").split(b".")
    return int(major), int(minor)


def runtime_entry(runtime: tuple[int, int]) -> bytes:
    return "{}.{}.0".format(*runtime).encode().ljust(16, b"\0")


def runtime_name(runtime: tuple[int, int]) -> str:
    """TensorFlow Lite went on as LiteRT, which has numbers of its own."""
    later = [name for first, name in _LITERT.items() if runtime <= first]
    return f"TensorFlow Lite {runtime[0]}.{runtime[1]}" + (
        f", or LiteRT {later[0]}" if later else ""
    )
