"""A graph's tensors are followed forward from its inputs, and back from its outputs."""

from collections.abc import Callable, Iterable

from ai_edge_litert import schema_py_generated as schema

from kerf.targets.litert.integer import ops
from kerf.targets.litert.integer.flatbuffer import File, Type

_FUSED = schema.ActivationFunctionType
_BOUNDING = (_FUSED.RELU6, _FUSED.RELU_N1_TO_1, _FUSED.TANH)


class Flow:
    """This holds what each op of a float file's main graph reads and makes."""

    def __init__(self, file: File) -> None:
        self._file, self._graph = file, file.model.subgraphs[0]
        self.inputs = [*map(int, self._graph.inputs)]
        self.outputs = [*map(int, self._graph.outputs)]
        self.makers = {int(t): op for op in self._graph.operators for t in op.outputs}

    def op_name(self, tensor: int) -> str:
        """Return the name of the op that makes the tensor, or nothing for an input."""
        return self._file.name(self.makers[tensor]) if tensor in self.makers else ""

    def sources(self, tensor: int) -> list[int]:
        """Return the computed floats that the tensor is made from."""
        read = map(int, self.makers[tensor].inputs) if tensor in self.makers else ()
        live = (t for t in read if t in self.makers or t in self.inputs)
        return [t for t in live if self._graph.tensors[t].type == Type.FLOAT32]

    def readers(self, tensors: Iterable[int]) -> set[int]:
        """Return the tensors that are made from any of these."""
        read = set(tensors)
        return {tensor for tensor in self.makers if read.intersection(self.sources(tensor))}

    def upstream(self, tensors: Iterable[int], ends: Callable[[int], bool]) -> set[int]:
        """Return these tensors and what they are made from, up to and with those that `ends`."""
        found, waiting = set[int](), list(tensors)
        while waiting:
            if (tensor := waiting.pop()) not in found:
                found.add(tensor)
                waiting += [] if ends(tensor) else self.sources(tensor)
        return found

    def last_stretch(self) -> set[int]:
        """Return the tensors from the last layers with weights to the outputs."""
        return self.upstream(self.outputs, lambda t: self.op_name(t) in (*ops.PRODUCTS, ops.LSTM))

    def unbounded(self, places: Iterable[int]) -> set[int]:
        """Return the tensors that can grow without limit if the inputs at these places do."""
        found = {self.inputs[place] for place in places}
        for tensor, operator in self.makers.items():
            name, read = self._file.name(operator), [*map(int, operator.inputs)]
            fused = getattr(operator.builtinOptions, "fusedActivationFunction", _FUSED.NONE)
            if name in ops.BOUNDED or fused in _BOUNDING:
                continue
            grows = found.intersection(read[:1] if name in ops.PICKING else read)
            if grows and self._graph.tensors[tensor].type != Type.BOOL:
                found.add(tensor)
        return found
