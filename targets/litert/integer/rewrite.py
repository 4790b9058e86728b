"""Gives each op of a graph its integer form, with conversions where float ops remain."""

from collections import Counter
from typing import Any

import numpy as np

from kerf.core.quantized import fits_nibbles
from kerf.core.ranges import affine
from kerf.targets.litert.integer import ops
from kerf.targets.litert.integer.calibration import Calibration
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.litert.integer.weights import Found, Recogniser

Affine = tuple[float, int]
"""A step and a zero point."""

FOLLOWS = "it follows a float op"
_LARGEST_CONSTANT = 1e4
"""Beyond it a constant is a mask, whose range would leave no steps for the values."""
_LARGEST_BIAS = 2**30


class Rewriter:
    """A tensor's number stands for its float form. Its integer forms are added beside it."""

    def __init__(
        self,
        file: File,
        graph: Any,
        recogniser: Recogniser,
        calibration: Calibration | None,
        nibbles: bool,
    ) -> None:
        """Without a calibration, only the weights become integers."""
        self._file, self._graph, self._recogniser = file, graph, recogniser
        self._calibration, self._nibbles = calibration or Calibration({}), nibbles
        self._integers: dict[int, dict[Affine, int]] = {}
        self._floats: dict[int, int] = {}
        self._kernels: dict[tuple[int, int], Found | None] = {}
        self._stored: dict[tuple[int, bytes], int] = {}
        self._operators: list[Any] = []
        self.left_float: Counter[tuple[str, str]] = Counter()
        """By op and reason."""
        self.kernel_types: Counter[str] = Counter()

    def run(self, integer_io: bool) -> None:
        graph, ranges = self._graph, self._calibration.ranges
        swapped = {}
        for tensor in map(int, graph.inputs):
            if integer_io and tensor in ranges:
                swapped[tensor] = self._declare(tensor, affine(*ranges[tensor]))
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
        graph.inputs = [swapped.get(t, t) for t in graph.inputs]
        graph.outputs = [swapped[t] for t in graph.outputs]
        for signature in self._file.model.signatureDefs:
            if self._file.model.subgraphs[signature.subgraphIndex] is graph:
                for port in (*signature.inputs, *signature.outputs):
                    port.tensorIndex = swapped.get(port.tensorIndex, port.tensorIndex)

    def _convert(self, operator: Any) -> None:
        name = self._file.name(operator)
        given = [t for t in operator.inputs if self._is_float(t)]
        if name in ops.READING and given and given[0] in self._integers:
            operator.inputs[0] = self._as_integer(given[0])
            return
        reason = self._obstacle(name, operator, given)
        if reason is None:
            self._make_integer(name, operator, given)
            return
        if product := ops.PRODUCTS.get(name):
            self._as_float(operator.inputs[1], product)
        operator.inputs = [self._as_float(t) for t in operator.inputs]
        self._floats.update({tensor: tensor for tensor in operator.outputs})
        if given and name not in ops.READING:
            self.left_float[name, reason] += 1

    def _obstacle(self, name: str, operator: Any, given: list[int]) -> str | None:
        """Why the op stays float, if it does."""
        ranges, uneven = self._calibration.ranges, self._calibration.uneven
        if name in ops.TOO_COARSE:
            return "8 bits are too coarse for it"
        if name not in ops.INTEGER and name not in ops.PRODUCTS:
            return "it has no integer kernel"
        constants = [values for t in given if (values := self._constant(t)) is not None]
        live = [t for t in given if self._constant(t) is None]
        if name in ops.ONE_STEP and constants:
            return "its integer kernel can't give each channel a step"
        if not live:
            return "it reads only constants"
        if any(t not in ranges for t in (*live, *operator.outputs)):
            return "its values have no finite range"
        if product := ops.PRODUCTS.get(name):
            if live != [operator.inputs[product.data]]:
                return "its kernel is not a constant"
            return None if self._kernel(operator.inputs[1], product) else "its kernel is float"
        if any(not np.abs(values).max() < _LARGEST_CONSTANT for values in constants):
            return "a constant is too large for 8 bits"
        if any(t in uneven and t not in self._integers for t in live):
            return "the input's features differ too much in size"
        # Going back to integers pays only at a product, and each change of type loses accuracy.
        if any(t not in self._integers and t not in self._graph.inputs for t in live):
            return FOLLOWS
        return None

    def _make_integer(self, name: str, operator: Any, given: list[int]) -> None:
        if name == "AVERAGE_POOL_2D" and self._file.global_pool_to_mean(self._graph, operator):
            name = "MEAN"
        wanted = ops.FIXED.get(name) or affine(*self._calibration.ranges[operator.outputs[0]])
        if product := ops.PRODUCTS.get(name):
            self._product(name, operator, product)
        else:
            common = wanted if name in ops.JOINING else None
            forms = {tensor: self._as_integer(tensor, common) for tensor in given}
            operator.inputs = [forms.get(tensor, tensor) for tensor in operator.inputs]
            if name in ops.MOVING:
                wanted = next(iter(self._integers[given[0]]))
        operator.outputs = [self._declare(tensor, wanted) for tensor in operator.outputs]

    def _product(self, name: str, operator: Any, product: ops.Product) -> None:
        inputs, tensors = operator.inputs, self._graph.tensors
        found = self._kernel(inputs[1], product)
        assert found is not None
        inputs[product.data] = self._as_integer(inputs[product.data])
        input_step = tensors[inputs[product.data]].quantization.scale[0]
        bias = self._constant(inputs[product.bias]) if product.bias < len(inputs) else None
        if bias is not None:
            found = _with_room(found, np.abs(bias) / (input_step * _LARGEST_BIAS))
            steps = input_step * found.steps
            inputs[product.bias] = self._file.add_tensor(
                self._graph,
                tensors[inputs[product.bias]],
                Type.INT32,
                steps,
                values=np.rint(bias.astype(float) / steps),
            )
        inputs[1] = self._store(inputs[1], found, product.int4_version is not None)
        narrow = tensors[inputs[1]].type == Type.INT4
        self._file.code(name, (narrow and product.int4_version) or product.int8_version)

    def _kernel(self, tensor: int, product: ops.Product) -> Found | None:
        key, values = (tensor, product.channel_axis), self._constant(tensor)
        if values is not None and key not in self._kernels:
            self._kernels[key] = self._recogniser.along(values, product.channel_axis, True)
            self.kernel_types["float32"] += self._kernels[key] is None
        return self._kernels.get(key)

    def _store(self, tensor: int, found: Found, may_pack: bool) -> int:
        key = (tensor, found.steps.tobytes())
        if key not in self._stored:
            narrow = may_pack and self._nibbles and fits_nibbles(found.values)
            self.kernel_types["int4" if narrow else "int8"] += 1
            self._stored[key] = self._file.add_tensor(
                self._graph,
                self._graph.tensors[tensor],
                Type.INT4 if narrow else Type.INT8,
                found.steps,
                axis=found.axis,
                values=found.values,
            )
        return self._stored[key]

    def _as_integer(self, tensor: int, wanted: Affine | None = None) -> int:
        forms, values = self._integers.get(tensor, {}), self._constant(tensor)
        if values is not None:
            wanted = wanted or affine(min(values.min(), 0), max(values.max(), 0))
        wanted = wanted or next(iter(forms), None) or affine(*self._calibration.ranges[tensor])
        if wanted in forms:
            return forms[wanted]
        if values is not None:
            rounded = np.clip(np.rint(values / wanted[0]) + wanted[1], -128, 127)
            return self._declare(tensor, wanted, rounded)
        source = self._floats[tensor] if tensor in self._floats else next(iter(forms.values()))
        made = self._declare(tensor, wanted)
        self._operators.append(self._file.operator("QUANTIZE", [source], [made]))
        return made

    def _as_float(self, tensor: int, product: ops.Product | None = None) -> int:
        if tensor in self._floats or not self._is_float(tensor):
            return self._floats.get(tensor, tensor)
        self._floats[tensor] = tensor
        if (values := self._constant(tensor)) is not None:
            found = self._kernel(tensor, product) if product else self._recogniser.anywhere(values)
            if found is None:
                return tensor
            source = self._store(tensor, found, may_pack=True)
            self._floats[tensor] = self._file.add_tensor(
                self._graph, self._graph.tensors[tensor], Type.FLOAT32, []
            )
        elif tensor in self._integers:
            source = next(iter(self._integers[tensor].values()))
        else:
            return tensor
        self._file.code("DEQUANTIZE", 2 if values is None else 5)
        self._operators.append(self._file.operator("DEQUANTIZE", [source], [self._floats[tensor]]))
        return self._floats[tensor]

    def _declare(self, tensor: int, form: Affine, values: Any = None) -> int:
        like = self._graph.tensors[tensor]
        made = self._file.add_tensor(self._graph, like, Type.INT8, *form, values=values)
        self._integers.setdefault(tensor, {})[form] = made
        return made

    def _is_float(self, tensor: int) -> bool:
        return tensor >= 0 and self._graph.tensors[tensor].type == Type.FLOAT32

    def _constant(self, tensor: int) -> Any:
        return self._file.constant(self._graph.tensors[tensor]) if tensor >= 0 else None


def _with_room(found: Found, least: Any) -> Found:
    """A bias must fit an int32 in its channel's step. Where it doesn't, the channel is all bias."""
    if (found.steps >= least).all():
        return found
    steps = np.maximum(found.steps, least).astype(np.float32)
    shape = [-1 if axis == found.axis else 1 for axis in range(found.values.ndim)]
    values = np.rint(found.values * (found.steps / steps).reshape(shape)).astype(np.int8)
    return Found(values, steps, found.axis)
