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
from kerf.nets.decoding import joined
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.targets.exporter import Exporter, ExportNotes
from kerf.targets.litert.converter import MissingOpsError
from kerf.targets.litert.floats import write_floats
from kerf.targets.litert.integer.calibration import ActivationPlan
from kerf.targets.litert.integer.dynamic import BLOCKS
from kerf.targets.litert.integer.flatbuffer import File
from kerf.targets.litert.integer.float_file import FloatFile, Rewritten
from kerf.targets.litert.integer.fusing import fuse_hard_swishes
from kerf.targets.litert.integer.gpu import gpu_figures
from kerf.targets.litert.integer.precision import choose_activations
from kerf.targets.litert.integer.rewrite import FOLLOWS
from kerf.targets.litert.integer.support import RuntimeSupport
from kerf.targets.litert.integer.unsigned import make_unsigned
from kerf.targets.litert.integer.versions import runtime_name
from kerf.targets.litert.metadata import finished_for_apps, needs_metadata
from kerf.targets.litert.ports import give_usual_shapes, port_ranges, put_in_order
from kerf.targets.litert.running import has_fixed_batch, loaded, predictor
from kerf.targets.litert.splicing import spliced
from kerf.targets.litert.suppression import builtin_suppression
from kerf.targets.litert.workloads import in_litert
from kerf.targets.timing import time_alternately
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
        give_usual_shapes(path, net)
        if net.takes_an_image and fuse_hard_swishes(file := File(path.read_bytes())):
            path.write_bytes(file.finished())
        if quantized.weights:
            written = self._make_integer(net, path, quantized)
            written = replace(written, notes=[*notes, *written.notes])
        else:
            file = File(path.read_bytes())
            if needs_metadata(net):
                path.write_bytes(finished_for_apps(file, net))
            written = ExportNotes(notes, runtime_figures(file))
        if net.takes_an_image:
            written.figures["gpu_delegate"] = gpu_figures(path.read_bytes())
        return written

    def add_decoder(
        self, net: Net, path: Path, quantized: Quantized, written: ExportNotes
    ) -> ExportNotes:
        assert net.decoder is not None
        heads, decoder, whole = path.read_bytes(), net.decoder, joined(net)
        with builtin_suppression():
            write_floats(decoder.net, path, sparse=False, calibrated=False, batch=1)
        put_in_order(path, decoder.net)
        tail = path.read_bytes()

        def with_decoder(content: bytes) -> bytes:
            return finished_for_apps(spliced(content, tail, decoder.places), whole)

        path.write_bytes(content := with_decoder(heads))
        figures = written.figures | runtime_figures(File(content))
        if "gpu_delegate" in figures:
            figures["gpu_delegate"] = gpu_figures(content)
        most, added = written.budgeted_bytes, len(content) - len(heads)
        return replace(
            written,
            figures=figures,
            float_variant=written.float_variant and with_decoder(written.float_variant),
            int8_variant=written.int8_variant and with_decoder(written.int8_variant),
            budgeted_bytes=most and most + added,
        )

    def _make_integer(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        floats, options = FloatFile(path.read_bytes(), net, quantized), self.options
        support = RuntimeSupport(quantized.activation_bits, options.integer_io or options.uint8_io)
        plan = choose_activations(floats, support) if quantized.calibration else None

        def form(plan: ActivationPlan | None, support: RuntimeSupport) -> tuple[Rewritten, bytes]:
            written = floats.to_integers(plan, support)
            if options.uint8_io:
                make_unsigned(written.file, net)
            return written, finished_for_apps(written.file, net)

        written, content = form(plan, support)
        most_bytes, error = len(content), max(written.dense_errors, default=math.inf)
        # Fine-tuning may move the error across the limit, so a trial's size allows for either form.
        if error < 2 * _HARMLESS:
            older, older_content = form(plan, one_scale := replace(support, one_dense_scale=True))
            is_older = older.file.oldest_runtime < written.file.oldest_runtime
            if is_older and len(older_content) <= _FEW_BYTES * most_bytes:
                most_bytes = max(most_bytes, len(older_content))
                if error < _HARMLESS and _is_within_tolerance(older_content, floats):
                    written, content, support = older, older_content, one_scale
        demanded, notes = bool(plan) and quantized.demanded, []
        if plan and not demanded and self._is_too_slow(content, floats):
            written, content = form(plan := None, support)
            notes.append("its activations are float, since integer ones were slower here")
        path.write_bytes(content)
        at_8_bits = None
        if "int4" in written.kernel_types and not quantized.dynamic:
            at_8_bits = form(plan, replace(support, nibbles=frozenset()))[1]
        return ExportNotes(
            [*notes, *float_notes(written, demanded)],
            integer_figures(written, net),
            rounds_activations=bool(plan or quantized.dynamic),
            integers_demanded=demanded,
            float_variant=floats.content,
            int8_variant=at_8_bits,
            budgeted_bytes=most_bytes,
        )

    def _is_too_slow(self, content: bytes, floats: FloatFile) -> bool:
        """Under a time budget, integer activations must not be slower than float ones."""
        if not (options := self.options).keep_latency:
            return False
        batch = floats.quantized.calibration[0]
        inputs = [x[np.arange(options.latency_batch) % len(x)] for x in batch]
        files = (content, floats.content)
        runners = [_runner(x, floats.net, options.latency_threads, inputs) for x in files]
        ours, theirs = time_alternately(runners, seconds=0.3)
        return ours > theirs

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        return loaded(path.read_bytes(), net, threads)

    def runner(
        self, net: Net, path: Path, threads: int, inputs: Sequence[Array]
    ) -> Callable[[], object]:
        return _runner(path.read_bytes(), net, threads, inputs)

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


def _runner(
    content: bytes, net: Net, threads: int, inputs: Sequence[Array]
) -> Callable[[], object]:
    """Time the interpreter alone. For a small model, Python's copying would be a third."""
    interpreter = Interpreter(model_content=content, num_threads=threads)
    predict = predictor(net, interpreter)
    predict(inputs)
    repeats = has_fixed_batch(interpreter) and len(inputs[0]) > 1
    return partial(predict, inputs) if repeats else interpreter.invoke


def _is_within_tolerance(content: bytes, floats: FloatFile) -> bool:
    net, tolerance = floats.net, floats.quantized.tolerance
    if tolerance is None:
        return True
    # The last digits of a value count, so its weights stay as they were trained.
    if floats.quantized.regresses and not floats.quantized.demanded:
        return False
    return tolerance.excess(loaded(content, net), loaded(floats.content, net)) <= 1
