"""model.tflite is converted from a SavedModel, and then given Kerf's own integers."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from kerf.core.errors import ExportError
from kerf.core.quantized import Quantized
from kerf.core.report import FileReport
from kerf.core.workload import Workload
from kerf.evaluation.task import Predict
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.nets.speedups import in_float32
from kerf.nets.tree import overridden
from kerf.targets.exporter import Exporter, ExportNotes
from kerf.targets.litert.converter import CONVERTER, MissingOpsError
from kerf.targets.litert.integer.calibration import calibrate
from kerf.targets.litert.integer.dynamic import BLOCKS
from kerf.targets.litert.integer.rewrite import FOLLOWS, to_int8, to_integers
from kerf.targets.litert.lean import lean_ops
from kerf.targets.litert.workloads import in_litert
from kerf.targets.signature import SIGNATURE, as_served, resources, trace
from kerf.utils.arrays import Array
from kerf.utils.text import gist

_WORTH_ENCODING = 0.3
"""A stored value takes an index too, so the encoding pays from about this sparsity."""
_LARGEST_FILE = 2**31
"""A flatbuffer counts its bytes in 31 bits."""
_LONGEST_UNROLLED = 256
"""Each time step adds its ops to the file, and to the converter's work."""


class LiteRTExporter(Exporter):
    def write(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        if (size := 4 * net.model.count_params()) >= _LARGEST_FILE:
            raise ExportError(
                f"the model has {size / 1e9:.2f} GB of float weights, and LiteRT's converter takes "
                f"at most {_LARGEST_FILE / 1e9:.2f}"
            )
        CONVERTER.start()
        kernels = [] if quantized.weights else find_kernels(net)[0]
        sparse = any(np.mean(k.variable.numpy() == 0) > _WORTH_ENCODING for k in kernels)
        try:
            notes = _convert(net, path, sparse, bool(quantized.calibration), batch=None)
        except MissingOpsError as error:
            if not any(name.startswith("TensorList") for name in error.names):
                raise
            notes = _convert(net, path, sparse, bool(quantized.calibration), batch=1)
            notes.append("it takes one sample at a time, as LiteRT's loops need a fixed batch")
            rows = [row for batch in quantized.calibration for row in _one_by_one(batch)]
            quantized = replace(quantized, calibration=rows)
        if not quantized.weights:
            return ExportNotes(notes)
        written = _make_integer(net, path, quantized, self.options.integer_io)
        return replace(written, notes=[*notes, *written.notes])

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=threads or _cores())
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
                given = encoded(as_served(values), *feed["quantization"])
                interpreter.set_tensor(feed["index"], given)
            interpreter.invoke()
            return [
                _decoded(interpreter.get_tensor(fetch["index"]), *fetch["quantization"])
                for fetch in fetches
            ]

        def predict_each(inputs: Sequence[Array]) -> list[Array]:
            answers = map(predict, _one_by_one(inputs))
            return [np.concatenate(parts) for parts in zip(*answers, strict=True)]

        return predict_each if _has_fixed_batch(interpreter) else predict


EXPORTER = LiteRTExporter


def _convert(net: Net, path: Path, sparse: bool, calibrated: bool, batch: int | None) -> list[str]:
    """Write the float file, and return notes on it."""
    with _unrolled(net), in_float32(net), lean_ops(net, calibrated):
        function = trace(net, batch=batch)
    # Only what inference reads. Tracking the Keras model would store every weight twice.
    module = tf.Module()
    module.parts = [*function.variables, *resources(net)]
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, {SIGNATURE: function})
        notes = []
        if sparse:
            try:
                CONVERTER.convert(folder, path, sparse=True)
                Interpreter(model_path=str(path)).allocate_tensors()
                return []
            except MissingOpsError:
                raise
            except (ExportError, RuntimeError, ValueError) as error:
                notes.append(f"it is dense, because the sparse encoding failed: {gist(error)}")
        CONVERTER.convert(folder, path, sparse=False)
    return notes


def _has_fixed_batch(interpreter: Interpreter) -> bool:
    return bool(interpreter.get_input_details()[0]["shape_signature"][0] == 1)


def _one_by_one(inputs: Sequence[Array]) -> list[list[Array]]:
    return [[values[row : row + 1] for values in inputs] for row in range(len(inputs[0]))]


def _cores() -> int:
    """Count the cores that this process may use. Threads beyond them spin and slow the rest."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def encoded(values: Array, scale: float, zero_point: int) -> Array:
    """Quantize values for an input with this scale and zero point. A float one has no scale."""
    return to_int8(values, scale, zero_point) if scale else values


def _decoded(values: Array, scale: float, zero_point: int) -> Array:
    return (values.astype(np.float32) - zero_point) * scale if scale else values


def _make_integer(net: Net, path: Path, quantized: Quantized, integer_io: bool) -> ExportNotes:
    content = path.read_bytes()
    calibration = calibrate(content, net, quantized) if quantized.calibration else None
    integer, types, left_float = to_integers(content, net, quantized, calibration, integer_io)
    path.write_bytes(integer)
    left = [{"op": op, "count": n, "reason": why} for (op, why), n in left_float.items()]
    notes = []
    # The sparse kernel gives floats by design, so what merely follows it is no cause for a note.
    causes = [item for item in left if item["reason"] != FOLLOWS]
    if causes := causes or ([] if BLOCKS in types else left):
        notes.append(
            f"{sum(left_float.values())} op(s) stay float; report.json lists them. "
            + "; ".join("{op}: {reason}".format(**item) for item in causes[:4])
        )
    elif count := types.get("float32"):
        notes.append(f"{count} kernel(s) are stored as floats, for lack of one scale per channel")
    at_8_bits = None
    if "int4" in types and not quantized.dynamic:
        at_8_bits = to_integers(content, net, quantized, calibration, integer_io, nibbles=False)[0]
    figures: FileReport = {"kernel_types": dict(types), "float_ops": left}
    return ExportNotes(notes, figures, bool(calibration or quantized.dynamic), at_8_bits)


def _unrolled(net: Net) -> AbstractContextManager[None]:
    """A recurrent loop over a free batch axis has no builtin ops; its unrolled steps do."""
    loops = (layer for layer in net.layers.values() if isinstance(layer, keras.layers.RNN))
    return overridden((layer, "unroll", True) for layer in loops if _is_short(layer))


def _is_short(layer: Any) -> bool:
    shapes = layer.get_build_config() or {}
    shape = shapes.get("input_shape") or shapes.get("shapes_dict", {}).get("sequences_shape")
    return bool(shape) and shape[1] is not None and shape[1] <= _LONGEST_UNROLLED
