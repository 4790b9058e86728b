"""model.tflite is converted from a SavedModel, and then given Kerf's own integers."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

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
from kerf.targets.litert.integer.calibration import calibrate
from kerf.targets.litert.integer.dialect import Dialect, to_levels
from kerf.targets.litert.integer.dynamic import BLOCKS
from kerf.targets.litert.integer.flatbuffer import File
from kerf.targets.litert.integer.rewrite import FOLLOWS, Rewritten, to_integers
from kerf.targets.litert.integer.versions import runtime_name
from kerf.targets.litert.workloads import in_litert
from kerf.targets.signature import SIGNATURE, as_served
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
            quantized = calibrated_one_by_one(quantized)
        if not quantized.weights:
            return ExportNotes(notes, runtime_figures(File(path.read_bytes())))
        written = _make_integer(net, path, quantized, self.options.integer_io)
        return replace(written, notes=[*notes, *written.notes])

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=threads or cores())
        return self._predictor(net, interpreter)

    def runner(
        self, net: Net, path: Path, threads: int, inputs: Sequence[Array]
    ) -> Callable[[], object]:
        """Time the interpreter alone. For a small model, Python's copying would be a third."""
        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=threads)
        predict = self._predictor(net, interpreter)
        predict(inputs)
        repeats = _has_fixed_batch(interpreter) and len(inputs[0]) > 1
        return partial(predict, inputs) if repeats else interpreter.invoke

    def workload_runner(self, load: Workload, batch: int, threads: int) -> Callable[[], object]:
        return in_litert(load, batch, threads)

    @staticmethod
    def _predictor(net: Net, interpreter: Interpreter) -> Predict:
        runner = interpreter.get_signature_runner(SIGNATURE)
        # The converter reorders tensors, so they are found by name.
        feeds = [runner.get_input_details()[port.name] for port in net.inputs]
        fetches = [runner.get_output_details()[port.name] for port in net.outputs]
        del runner
        shapes: list[tuple[int, ...]] = []

        def predict(inputs: Sequence[Array]) -> list[Array]:
            if shapes != [values.shape for values in inputs]:
                shapes[:] = [values.shape for values in inputs]
                for feed, shape in zip(feeds, shapes, strict=True):
                    interpreter.resize_tensor_input(feed["index"], shape)
                interpreter.allocate_tensors()
            for feed, values in zip(feeds, inputs, strict=True):
                given = encoded(as_served(values), *feed["quantization"], dtype=feed["dtype"])
                interpreter.set_tensor(feed["index"], given)
            interpreter.reset_all_variables()  # A fused LSTM keeps its state.
            interpreter.invoke()
            return [
                decoded(interpreter.get_tensor(fetch["index"]), *fetch["quantization"])
                for fetch in fetches
            ]

        def predict_each(inputs: Sequence[Array]) -> list[Array]:
            answers = map(predict, _one_by_one(inputs))
            return [np.concatenate(parts) for parts in zip(*answers, strict=True)]

        return predict_each if _has_fixed_batch(interpreter) else predict


EXPORTER = LiteRTExporter


def _has_fixed_batch(interpreter: Interpreter) -> bool:
    return bool(interpreter.get_input_details()[0]["shape_signature"][0] == 1)


def _one_by_one(inputs: Sequence[Array]) -> list[list[Array]]:
    return [[values[row : row + 1] for values in inputs] for row in range(len(inputs[0]))]


def calibrated_one_by_one(quantized: Quantized) -> Quantized:
    rows = [row for batch in quantized.calibration for row in _one_by_one(batch)]
    return replace(quantized, calibration=rows)


def cores() -> int:
    """Count the cores that this process may use. Threads beyond them spin and slow the rest."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def encoded(values: Array, scale: float, zero_point: int, *, dtype: Any = np.int8) -> Array:
    """Quantize values for an input with this scale and zero point. A float one has no scale."""
    return to_levels(values, scale, zero_point, dtype) if scale else values


def decoded(values: Array, scale: float, zero_point: int) -> Array:
    return (values.astype(np.float32) - zero_point) * scale if scale else values


def runtime_figures(file: File) -> FileReport:
    return {"oldest_runtime": runtime_name(file.oldest_runtime)}


def float_notes(rewritten: Rewritten) -> list[str]:
    left, types = rewritten.float_ops(), rewritten.kernel_types
    # The sparse kernel gives floats by design, so what merely follows it is no cause for a note.
    causes = [item for item in left if item["reason"] != FOLLOWS]
    if causes := causes or ([] if BLOCKS in types else left):
        return [
            f"{rewritten.left_float.total()} op(s) stay float; report.json lists them. "
            + "; ".join("{op}: {reason}".format(**item) for item in causes[:4])
        ]
    if count := types.get("float32"):
        return [f"{count} kernel(s) are stored as floats, for lack of one scale per channel"]
    return []


def _make_integer(net: Net, path: Path, quantized: Quantized, integer_io: bool) -> ExportNotes:
    floats = path.read_bytes()
    calibration = calibrate(floats, net, quantized) if quantized.calibration else None
    rewrite = partial(to_integers, floats, net, quantized, calibration)
    dialect = Dialect(quantized.activation_bits, integer_io)
    content = (written := rewrite(dialect)).file.finished()
    most_bytes, error = len(content), max(written.dense_errors, default=math.inf)
    # Fine-tuning may move the error across the limit, so a trial's size allows for either form.
    if error < 2 * _HARMLESS:
        older = rewrite(older_dialect := replace(dialect, one_dense_scale=True))
        size = len(older_content := older.file.finished())
        if (
            older.file.oldest_runtime < written.file.oldest_runtime
            and size <= _FEW_BYTES * most_bytes
        ):
            most_bytes = max(most_bytes, size)
            if error < _HARMLESS:
                written, content, dialect = older, older_content, older_dialect
    path.write_bytes(content)
    at_8_bits = None
    if "int4" in written.kernel_types and not quantized.dynamic:
        at_8_bits = rewrite(replace(dialect, nibbles=frozenset())).file.finished()
    figures: FileReport = {
        "kernel_types": dict(written.kernel_types),
        "float_ops": written.float_ops(),
        **runtime_figures(written.file),
    }
    rounds = bool(calibration or quantized.dynamic)
    return ExportNotes(float_notes(written), figures, rounds, at_8_bits, most_bytes)
