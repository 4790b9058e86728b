"""A model becomes a file of integers at batch 1, with only the ops that TFLite Micro has."""

from dataclasses import dataclass
from pathlib import Path

from kerf.core.quantized import Quantized
from kerf.core.report import FileReport
from kerf.nets.net import Net
from kerf.targets.litert.converter import MissingOpsError
from kerf.targets.litert.exporter import calibrated_one_by_one, float_notes, runtime_figures
from kerf.targets.litert.floats import write_floats
from kerf.targets.litert.integer.calibration import calibrate
from kerf.targets.litert.integer.flatbuffer import File
from kerf.targets.litert.integer.rewrite import to_integers
from kerf.targets.micro import operators, recurrent, tracing
from kerf.utils.arrays import Array


@dataclass(frozen=True)
class IntegerFile:
    content: bytes
    notes: list[str]
    figures: FileReport
    sample: list[Array]
    """This is one real sample's inputs, as the model takes them."""


def integer_file(net: Net, path: Path, quantized: Quantized, nibbles: bool) -> IntegerFile:
    """`path` is where the converter may leave its float file."""
    operators.check_ports(net)
    fused, quantized = set[int](), calibrated_one_by_one(quantized)
    hooks = [*tracing.plain_hooks(net), *recurrent.fusing_hooks(net, fused)]
    try:
        write_floats(net, path, False, True, batch=1, hooks=[*hooks, *tracing.naming_hooks(net)])
    except MissingOpsError as error:
        raise operators.refusal(net, error.names, error.failure) from error
    file = operators.adapted(File(path.read_bytes()))
    operators.check_operators(file, net)
    recurrent.without_cell_clip(file)
    _ports_in_order(file, net)
    floats = file.finished()
    calibration = calibrate(floats, net, quantized)
    dialect = operators.dialect(quantized.activation_bits, nibbles)
    written = to_integers(floats, net, quantized, calibration, dialect)
    notes = [*recurrent.unrolled_notes(net, fused), *float_notes(written)]
    if calibration.uneven:
        notes.append(
            "an input's features differ too much in size for one scale. Normalise them before the "
            "model" + (", or give --activation_bits 16" if dialect.activation_bits == 8 else "")
        )
    content = operators.split_concatenations(written.file).finished()
    figures: FileReport = {
        "kernel_types": dict(written.kernel_types),
        "float_ops": written.float_ops(),
        **runtime_figures(written.file),
    }
    return IntegerFile(content, notes, figures, list(quantized.calibration[0]))


def _ports_in_order(file: File, net: Net) -> None:
    """TFLite Micro reads no signature, so its ports are known by their places."""
    (signature,), graph = file.model.signatureDefs, file.model.subgraphs[0]
    for side, ports in (("inputs", net.inputs), ("outputs", net.outputs)):
        places = {entry.name.decode(): entry.tensorIndex for entry in getattr(signature, side)}
        setattr(graph, side, [places[port.name] for port in ports])
        for port in ports:
            graph.tensors[places[port.name]].name = port.name
