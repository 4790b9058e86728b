"""Each op of a graph gets its integer form, with conversions where float ops remain."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerf.core.quantized import Quantized, fits_nibbles
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.targets.litert.integer import lstm, ops
from kerf.targets.litert.integer.calibration import Calibration
from kerf.targets.litert.integer.dialect import Affine, Dialect, to_levels
from kerf.targets.litert.integer.dynamic import DynamicLayers
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.litert.integer.grouped import KnownKernels
from kerf.targets.litert.integer.hybrid import OUTLIERS, Hybrids
from kerf.targets.litert.integer.weights import (
    IntegerKernel,
    ScaleMatcher,
    error_with_one_scale,
    nearest,
    with_room,
)

FOLLOWS = "it follows a float op"
_LARGEST_CONSTANT = 1e4
"""Beyond it a constant is a mask, whose range would leave no levels for the values."""


@dataclass
class Rewritten:
    file: File
    kernel_types: Counter[str] = field(default_factory=Counter)
    left_float: Counter[tuple[str, str]] = field(default_factory=Counter)
    """This counts ops by their name and the reason."""
    dense_errors: list[float] = field(default_factory=list)
    """One scale would add this relative error to each dense kernel that has one per channel."""

    def float_ops(self) -> list[dict[str, Any]]:
        return [{"op": op, "count": n, "reason": why} for (op, why), n in self.left_float.items()]


def to_integers(
    content: bytes,
    net: Net,
    quantized: Quantized,
    calibration: Calibration | None,
    dialect: Dialect,
) -> Rewritten:
    result, matcher = Rewritten(file := File(content)), ScaleMatcher(quantized.weights.values())
    looks_up = any(kernel.by_token for kernel in find_kernels(net)[0])
    if (quantized.dynamic or looks_up) and not dialect.embedded:
        known = KnownKernels(net, quantized)
        for graph in file.model.subgraphs:
            hybrids = Hybrids(file, graph, known, quantized, bool(dialect.nibbles))
            result.kernel_types += hybrids.rewrite()
    for index, graph in enumerate(file.model.subgraphs):
        # The other graphs are the bodies of loops, whose tensors calibration can't see.
        rewriter = _Rewriter(file, graph, matcher, None if index else calibration, dialect)
        rewriter.run(dialect.integer_io and not index)
        result.kernel_types += rewriter.kernel_types
        result.dense_errors += rewriter.dense_errors.values()
        for (name, reason), count in rewriter.left_float.items() if calibration else ():
            result.left_float[name, "it is inside a loop" if index else reason] += count
    return result


class _Rewriter:
    """A tensor's number stands for its float form. Its integer forms are added beside it."""

    def __init__(
        self,
        file: File,
        graph: Any,
        matcher: ScaleMatcher,
        calibration: Calibration | None,
        dialect: Dialect,
    ) -> None:
        """Without a calibration, only weights become integers."""
        self._file, self._graph, self._matcher = file, graph, matcher
        self._calibration, self._dialect = calibration or Calibration({}), dialect
        self._integers: dict[int, dict[Affine, int]] = {}
        self._floats: dict[int, int] = {}
        self._kernels: dict[tuple[int, int], IntegerKernel | None] = {}
        self._stored: dict[tuple[int, bytes], int] = {}
        self._dynamic = DynamicLayers(file, graph) if calibration and not dialect.embedded else None
        self._operators: list[Any] = []
        self.left_float: Counter[tuple[str, str]] = Counter()
        self.kernel_types: Counter[str] = Counter()
        self.dense_errors: dict[int, float] = {}

    def run(self, integer_io: bool) -> None:
        graph, ranges = self._graph, self._calibration.ranges
        swapped = {}
        for tensor in map(int, graph.inputs):
            if integer_io and tensor in ranges:
                swapped[tensor] = self._declare(tensor, self._affine(tensor))
            else:
                self._floats[tensor] = tensor
        for operator in graph.operators:
            operator.inputs = [int(tensor) for tensor in operator.inputs]
            operator.outputs = [int(tensor) for tensor in operator.outputs]
            self._convert(operator)
            self._operators.append(operator)
        for tensor in map(int, graph.outputs):
            wanted = integer_io and tensor in ranges
            swapped[tensor] = self._as_integer(tensor) if wanted else self._as_float(tensor)
        for old, new in swapped.items():
            graph.tensors[new].name = graph.tensors[old].name
        graph.operators = self._operators
        self.kernel_types.update(self._dynamic.kernel_types if self._dynamic else ())
        graph.inputs = [swapped.get(t, t) for t in graph.inputs]
        graph.outputs = [swapped[t] for t in graph.outputs]
        for signature in self._file.model.signatureDefs:
            if self._file.model.subgraphs[signature.subgraphIndex] is graph:
                for port in (*signature.inputs, *signature.outputs):
                    port.tensorIndex = swapped.get(port.tensorIndex, port.tensorIndex)

    def _convert(self, operator: Any) -> None:
        name = self._file.name(operator)
        floats = [t for t in operator.inputs if self._is_float(t)]
        reads = name in ops.READING and not self._dialect.lacks(name)
        if reads and floats and floats[0] in self._integers:
            operator.inputs[0] = self._as_integer(floats[0])
            return
        if name == "FULLY_CONNECTED" and self._make_dynamic(operator):
            return
        reason = self._obstacle(name, operator, floats)
        if reason is None:
            self._make_integer(name, operator, floats)
            return
        if name in ops.PRODUCTS:
            self._as_float(operator.inputs[1], name)
        operator.inputs = [self._as_float(t) for t in operator.inputs]
        self._floats.update({tensor: tensor for tensor in operator.outputs})
        if floats and name not in ops.READING:
            self.left_float[name, reason] += 1

    def _make_dynamic(self, operator: Any) -> bool:
        """Give a dense layer the dynamic-range form if that suits it, and say whether it did."""
        kernel = self._kernel(operator.inputs[1], "FULLY_CONNECTED")
        if self._dynamic is None or kernel is None or not self._dynamic.takes(operator, kernel):
            return False
        operator.inputs[::2] = map(self._as_float, operator.inputs[::2])  # The data and the bias.
        self._operators += self._dynamic.rewrite(operator, kernel)
        self._floats.update({tensor: tensor for tensor in operator.outputs})
        return True

    def _obstacle(self, name: str, operator: Any, floats: list[int]) -> str | None:
        """Return the reason why the op stays float, if it does."""
        ranges, uneven = self._calibration.ranges, self._calibration.uneven
        if name in ops.TOO_COARSE:
            return "8 bits are too coarse for it"
        if name not in (*ops.INTEGER, *ops.PRODUCTS, ops.LSTM) or self._dialect.lacks(name):
            return "it has no integer kernel"
        if name == ops.LSTM:
            known = {operator.inputs[0], *operator.outputs} <= ranges.keys()
            return None if known else "its values have no finite range"
        constants = [values for t in floats if (values := self._constant(t)) is not None]
        live = [t for t in floats if self._constant(t) is None]
        if name == "GATHER" and constants and self._dialect.embedded:
            return None if operator.outputs[0] in ranges else "its values have no finite range"
        if name in ops.ONE_SCALE and constants:
            return "its integer kernel can't give each channel a scale"
        if not live:
            return "it reads only constants"
        if any(t not in ranges for t in (*live, *operator.outputs)):
            return "its values have no finite range"
        if product := ops.PRODUCTS.get(name):
            if live != [operator.inputs[product.data]]:
                return "its kernel is not a constant"
            return None if self._kernel(operator.inputs[1], name) else "its kernel is float"
        if any(not np.abs(values).max() < _LARGEST_CONSTANT for values in constants):
            return "a constant is too large for 8 bits"
        if any(t in uneven and t not in self._integers for t in live):
            return "the input's features differ too much in size"
        # Going back to integers pays only at a product, and each change of type loses accuracy.
        if any(t not in self._integers and t not in self._graph.inputs for t in live):
            return FOLLOWS
        return None

    def _make_integer(self, name: str, operator: Any, floats: list[int]) -> None:
        if name == "AVERAGE_POOL_2D" and self._file.global_pool_to_mean(self._graph, operator):
            name = "MEAN"
        dialect = self._dialect
        wanted = dialect.fixed(name) or self._affine(operator.outputs[0])
        if name in ops.PRODUCTS:
            self._product(name, operator)
        elif name == ops.LSTM:
            operator.inputs[0] = self._as_integer(operator.inputs[0])
            cell = self._calibration.ranges[operator.inputs[lstm.CELL]]
            lstm.to_integers(
                self._file, self._graph, operator, self._matcher, dialect, wanted, cell
            )
            self.kernel_types["int8"] += 2
        else:
            common = wanted if name in ops.JOINING else None
            forms = {tensor: self._as_integer(tensor, common) for tensor in floats}
            operator.inputs = [forms.get(tensor, tensor) for tensor in operator.inputs]
            if name in ops.MOVING or name in dialect.keep_their_scale:
                wanted = next(iter(self._integers[floats[0]]))
            if name in ("ADD", "SUB") and dialect.activation_bits == 16:
                operator.builtinOptions.potScaleInt16 = False
        operator.outputs = [self._declare(tensor, wanted) for tensor in operator.outputs]

    def _product(self, name: str, operator: Any) -> None:
        inputs, tensors, product = operator.inputs, self._graph.tensors, ops.PRODUCTS[name]
        kernel = self._kernel(inputs[1], name)
        assert kernel is not None
        inputs[product.data] = self._as_integer(inputs[product.data])
        input_scale = tensors[inputs[product.data]].quantization.scale[0]
        bias = self._constant(inputs[product.bias]) if product.bias < len(inputs) else None
        if bias is not None:
            kind, largest = self._dialect.bias
            kernel = with_room(kernel, np.abs(bias) / (input_scale * largest))
            scales = input_scale * kernel.scales
            bias = np.rint(bias.astype(float) / scales)
            inputs[product.bias] = self._add(inputs[product.bias], kind, scales, values=bias)
        if name == "FULLY_CONNECTED" and len(kernel.scales) > 1:
            self.dense_errors[inputs[1]] = error_with_one_scale(kernel)
        inputs[1] = self._store(inputs[1], kernel, self._dialect.takes_nibbles(name))

    def _kernel(self, tensor: int, name: str) -> IntegerKernel | None:
        axis, values = ops.PRODUCTS[name].channel_axis, self._constant(tensor)
        apart = self._graph.tensors[tensor].name == OUTLIERS
        if values is not None and (tensor, axis) not in self._kernels and not apart:
            found = self._matcher.along(values, axis, True)
            if found is None and self._dialect.embedded:
                found = nearest(values, axis, False)
            if found and name == "FULLY_CONNECTED" and self._dialect.one_dense_scale:
                found = self._matcher.whole(values, axis)
            self._kernels[tensor, axis] = found
            self.kernel_types["float32"] += found is None
        return self._kernels.get((tensor, axis))

    def _store(self, tensor: int, kernel: IntegerKernel, may_pack: bool) -> int:
        key = (tensor, kernel.scales.tobytes())
        if key not in self._stored:
            narrow = may_pack and fits_nibbles(kernel.values)
            self.kernel_types["int4" if narrow else "int8"] += 1
            kind, (values, scales, axis) = Type.INT4 if narrow else Type.INT8, kernel
            self._stored[key] = self._add(tensor, kind, scales, 0, axis, values)
        return self._stored[key]

    def _affine(self, tensor: int) -> Affine:
        return self._dialect.affine(*self._calibration.ranges[tensor])

    def _as_integer(self, tensor: int, wanted: Affine | None = None) -> int:
        forms, values = self._integers.get(tensor, {}), self._constant(tensor)
        if values is not None:
            wanted = wanted or self._dialect.affine(min(values.min(), 0), max(values.max(), 0))
        wanted = wanted or next(iter(forms), None) or self._affine(tensor)
        if wanted in forms:
            return forms[wanted]
        if values is not None:
            return self._declare(tensor, wanted, to_levels(values, *wanted, self._dialect.dtype))
        source = self._floats[tensor] if tensor in self._floats else next(iter(forms.values()))
        added = self._declare(tensor, wanted)
        self._operators.append(self._file.operator("QUANTIZE", [source], [added]))
        return added

    def _as_float(self, tensor: int, product: str | None = None) -> int:
        if tensor in self._floats or not self._is_float(tensor):
            return self._floats.get(tensor, tensor)
        self._floats[tensor] = tensor
        if (values := self._constant(tensor)) is not None:
            if self._dialect.embedded:  # Expanded, the constant would take RAM in place of flash.
                return tensor
            kernel = self._kernel(tensor, product) if product else self._matcher.anywhere(values)
            if kernel is None:
                return tensor
            source = self._store(tensor, kernel, "DEQUANTIZE" in self._dialect.nibbles)
            self._floats[tensor] = self._add(tensor, Type.FLOAT32, [])
        elif tensor in self._integers:
            source = next(iter(self._integers[tensor].values()))
        else:
            return tensor
        self._operators.append(self._file.operator("DEQUANTIZE", [source], [self._floats[tensor]]))
        return self._floats[tensor]

    def _declare(self, tensor: int, form: Affine, values: Any = None) -> int:
        added = self._add(tensor, self._dialect.type, *form, values=values)
        self._integers.setdefault(tensor, {})[form] = added
        return added

    def _add(self, like: int, *args: Any, **kwargs: Any) -> int:
        return self._file.add_tensor(self._graph, self._graph.tensors[like], *args, **kwargs)

    def _is_float(self, tensor: int) -> bool:
        return tensor >= 0 and self._graph.tensors[tensor].type == Type.FLOAT32

    def _constant(self, tensor: int) -> Any:
        return self._file.constant(self._graph.tensors[tensor]) if tensor >= 0 else None
