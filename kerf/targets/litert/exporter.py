"""model.tflite is converted from a SavedModel, and then given Kerf's own integers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from kerf.core.quantized import Quantized
from kerf.core.report import FileReport
from kerf.core.workload import Workload
from kerf.evaluation.task import Predict
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.targets.exporter import Exporter, ExportNotes
from kerf.targets.litert.converter import MissingOpsError
from kerf.targets.litert.floats import write_floats
from kerf.targets.litert.integer.dynamic import BLOCKS
from kerf.targets.litert.integer.flatbuffer import File
from kerf.targets.litert.integer.float_file import FloatFile, Rewritten
from kerf.targets.litert.integer.precision import choose_activations
from kerf.targets.litert.integer.rewrite import FOLLOWS
from kerf.targets.litert.integer.support import RuntimeSupport
from kerf.targets.litert.integer.versions import runtime_name
from kerf.targets.litert.ports import port_ranges, put_in_order
from kerf.targets.litert.running import has_fixed_batch, loaded, predictor
from kerf.targets.litert.workloads import in_litert
from kerf.utils.arrays import Array

_WORTH_ENCODING = 0.3
"""A stored value takes an index too, so the encoding pays from about this sparsity."""
_HARMLESS = 0.02
"""This relative error is about what 8-bit activations add anyway, so a kernel may take it too."""
_FEW_BYTES = 1.01


class LiteRTExporter(Exporter):
    def write(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        kernels = [] if quantized.weights else find_kernels(net)[0]
        sparse = any(np.mean(k.variable.numpy() == 0) > _WORTH_ENCODING for k in kernels)
        try:
            notes = write_floats(net, path, sparse, bool(quantized.calibration), batch=None)
        except MissingOpsError as error:
            if not any(name.startswith("TensorList") for name in error.names):
                raise
            notes = write_floats(net, path, sparse, bool(quantized.calibration), batch=1)
            notes.append("it takes one sample at a time, as LiteRT's loops need a fixed batch")
        put_in_order(path, net)
        if not quantized.weights:
            return ExportNotes(notes, runtime_figures(File(path.read_bytes())))
        written = _make_integer(net, path, quantized, self.options.integer_io)
        return replace(written, notes=[*notes, *written.notes])

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        return loaded(path.read_bytes(), net, threads)

    def runner(
        self, net: Net, path: Path, threads: int, inputs: Sequence[Array]
    ) -> Callable[[], object]:
        """Time the interpreter alone. For a small model, Python's copying would be a third."""
        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=threads)
        predict = predictor(net, interpreter)
        predict(inputs)
        repeats = has_fixed_batch(interpreter) and len(inputs[0]) > 1
        return partial(predict, inputs) if repeats else interpreter.invoke

    def workload_runner(self, load: Workload, batch: int, threads: int) -> Callable[[], object]:
        return in_litert(load, batch, threads)


def runtime_figures(file: File) -> FileReport:
    return {"oldest_runtime": runtime_name(file.oldest_runtime)}


def integer_figures(written: Rewritten, net: Net) -> FileReport:
    return {
        "kernel_types": dict(written.kernel_types),
        "float_ops": written.float_ops(),
        "activations": written.activations,
        "port_ranges": port_ranges(written.file, net),
        **runtime_figures(written.file),
    }


def float_notes(rewritten: Rewritten, demanded: bool) -> list[str]:
    """Floats are worth a warning only to whoever asked for integers."""
    left, types = rewritten.float_ops() if demanded else [], rewritten.kernel_types
    # The sparse kernel gives floats by design, so what merely follows it is no cause for a note.
    causes = [item for item in left if item["reason"] != FOLLOWS]
    if causes := causes or ([] if BLOCKS in types else left):
        return [
            f"{rewritten.left_float.total()} op(s) stay float; report.json lists them. "
            + "; ".join("{op}: {reason}".format(**item) for item in causes[:4])
        ]
    if not rewritten.forms and (count := types.get("float32")):
        return [f"{count} kernel(s) are stored as floats, for lack of one scale per channel"]
    return []


def _make_integer(net: Net, path: Path, quantized: Quantized, integer_io: bool) -> ExportNotes:
    floats = FloatFile(path.read_bytes(), net, quantized)
    support = RuntimeSupport(quantized.activation_bits, integer_io)
    calibration = choose_activations(floats, support) if quantized.calibration else None
    rewrite = partial(floats.to_integers, calibration)
    content = (written := rewrite(support)).file.finished()
    most_bytes, error = len(content), max(written.dense_errors, default=math.inf)
    # Fine-tuning may move the error across the limit, so a trial's size allows for either form.
    if error < 2 * _HARMLESS:
        older = rewrite(older_support := replace(support, one_dense_scale=True))
        size = len(older_content := older.file.finished())
        if (
            older.file.oldest_runtime < written.file.oldest_runtime
            and size <= _FEW_BYTES * most_bytes
        ):
            most_bytes = max(most_bytes, size)
            if error < _HARMLESS and _is_within_tolerance(older_content, floats):
                written, content, support = older, older_content, older_support
    path.write_bytes(content)
    at_8_bits = None
    if "int4" in written.kernel_types and not quantized.dynamic:
        at_8_bits = rewrite(replace(support, nibbles=frozenset())).file.finished()
    figures, demanded = integer_figures(written, net), bool(calibration) and quantized.demanded
    return ExportNotes(
        float_notes(written, demanded),
        figures,
        rounds_activations=bool(calibration or quantized.dynamic),
        integers_demanded=demanded,
        float_variant=floats.content,
        int8_variant=at_8_bits,
        budgeted_bytes=most_bytes,
    )


def _is_within_tolerance(content: bytes, floats: FloatFile) -> bool:
    net, tolerance = floats.net, floats.quantized.tolerance
    if tolerance is None:
        return True
    # The last digits of a value count, so its weights stay as they were trained.
    if floats.quantized.regresses and not floats.quantized.demanded:
        return False
    return tolerance.excess(loaded(content, net), loaded(floats.content, net)) <= 1
