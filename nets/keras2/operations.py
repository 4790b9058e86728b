"""This module maps the TensorFlow calls that Keras 2 allowed between layers to `keras.ops`."""

from collections.abc import Callable
from typing import Any

from keras import ops

OPERATION_LAYERS = ("TFOpLambda", "SlicingOpLambda")


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x)


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: function(x, y)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis=None, keepdims=False: function(x, _axes(axis), keepdims)


def _axes(axis: Any) -> Any:
    return tuple(axis) if isinstance(axis, list) else axis


def _sliced(tensor: Any, slice_spec: Any) -> Any:
    parts = slice_spec if isinstance(slice_spec, list | tuple) else [slice_spec]
    return tensor[
        tuple(slice(p["start"], p["stop"], p["step"]) if isinstance(p, dict) else p for p in parts)
    ]


def _split(value: Any, num_or_size_splits: Any, axis: int = 0) -> Any:
    sizes = num_or_size_splits
    borders = sizes if isinstance(sizes, int) else [sum(sizes[:i]) for i in range(1, len(sizes))]
    return ops.split(value, borders, axis)


def _matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    a, b = (ops.swapaxes(x, -1, -2) if t else x for x, t in ((a, transpose_a), (b, transpose_b)))
    return ops.matmul(a, b)


_ELEMENTWISE = (
    "math.abs math.exp math.log math.negative math.rsqrt math.sigmoid math.softplus math.sqrt "
    "math.square math.tanh nn.elu nn.relu nn.relu6 nn.silu"
)
_PAIRWISE = "math.add math.divide math.maximum math.minimum math.multiply math.subtract"

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(ops, name.split(".")[1])) for name in _ELEMENTWISE.split()},
    **{name: _binary(getattr(ops, name.split(".")[1])) for name in _PAIRWISE.split()},
    **{f"math.reduce_{n}": _reduction(getattr(ops, n)) for n in ("max", "mean", "min", "sum")},
    "__operators__.add": _binary(ops.add),
    "__operators__.getitem": _sliced,
    "cast": lambda x, dtype: ops.cast(x, getattr(dtype, "name", dtype)),
    "clip_by_value": lambda x, clip_value_min, clip_value_max: ops.clip(
        x, clip_value_min, clip_value_max
    ),
    "compat.v1.pad": lambda x, paddings, constant_values=0: ops.pad(
        x, paddings, constant_values=constant_values
    ),
    "compat.v1.squeeze": lambda x, axis: ops.squeeze(x, _axes(axis)),
    "compat.v1.transpose": lambda x, perm: ops.transpose(x, perm),
    "concat": lambda values, axis: ops.concatenate(values, axis),
    "expand_dims": lambda x, axis: ops.expand_dims(x, axis),
    "identity": lambda x: x,
    "linalg.matmul": _matmul,
    "math.pow": _binary(ops.power),
    "math.truediv": _binary(ops.divide),
    "nn.gelu": lambda x, approximate=False: ops.gelu(x, approximate),
    "nn.leaky_relu": lambda x, alpha=0.2: ops.leaky_relu(x, alpha),
    "nn.softmax": lambda x, axis=None: ops.softmax(x, -1 if axis is None else axis),
    "reshape": lambda x, shape: ops.reshape(x, tuple(shape)),
    "split": _split,
    "stack": lambda values, axis=0: ops.stack(values, axis),
}
"""Each goes by its name under `tf`, and takes the arguments of TensorFlow's function."""
