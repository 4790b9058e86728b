"""A model becomes a file of integers at batch 1, with only the ops that TFLite Micro has."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kerf.core.quantized import Quantized
from kerf.core.report import FileReport
from kerf.nets.net import Net
from kerf.targets.litert.converter import MissingOpsError
from kerf.targets.litert.exporter import float_notes, integer_figures
from kerf.targets.litert.floats import write_floats
from kerf.targets.litert.integer.flatbuffer import File
from kerf.targets.litert.integer.float_file import FloatFile
from kerf.targets.litert.integer.precision import choose_activations
from kerf.targets.litert.ports import put_in_order
from kerf.targets.micro import operators, recurrent, tracing
from kerf.utils.arrays import Array, generator


@dataclass(frozen=True)
class IntegerFile:
    content: bytes
    notes: list[str]
    figures: FileReport
    sample: list[Array]
    """This is the test vector's inputs, as the model takes them."""


def integer_file(
    net: Net, path: Path, quantized: Quantized, nibbles: bool, real_sample: bool = False
) -> IntegerFile:
    """`path` is where the converter may leave its float file."""
    operators.check_ports(net)
    fused = set[int]()
    hooks = [*tracing.plain_hooks(net), *recurrent.fusing_hooks(net, fused)]
    try:
        write_floats(net, path, False, True, batch=1, hooks=[*hooks, *tracing.naming_hooks(net)])
    except MissingOpsError as error:
        raise operators.refusal(net, error.names, error.failure) from error
    put_in_order(path, net)
    file = operators.adapted(File(path.read_bytes()))
    operators.check_operators(file, net)
    recurrent.without_cell_clip(file)
    graph = file.model.subgraphs[0]
    for port, tensor in zip(
        (*net.inputs, *net.outputs), (*graph.inputs, *graph.outputs), strict=True
    ):
        graph.tensors[tensor].name = port.name
    floats = FloatFile(file.finished(), net, quantized)
    support = operators.support(quantized.activation_bits, nibbles)
    calibration = choose_activations(floats, support)
    written = floats.to_integers(calibration, support)
    notes = [*recurrent.unrolled_notes(net, fused), *float_notes(written, True)]
    if calibration.wide:
        notes.append(
            f"its inputs and its first {written.activations.get('int16', 0)} layer(s) with "
            "weights are int16, because 8 bits would change its answers"
        )
    content = operators.split_concatenations(written.file).finished()
    columns = [np.concatenate(column) for column in zip(*quantized.calibration, strict=True)]
    sample = [values[:1] if real_sample else _made_up(values) for values in columns]
    return IntegerFile(content, notes, integer_figures(written, net), sample)


def _made_up(samples: Array) -> Array:
    """Return a batch of one that is noise, with each value within those that its place takes."""
    low, high = (end(samples, axis=0, keepdims=True).astype(float) for end in (np.min, np.max))
    values = generator(0, "test vector").uniform(low, high)
    return (values if samples.dtype.kind == "f" else np.rint(values)).astype(samples.dtype)
