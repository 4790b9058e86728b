"""serving/1/ is written here in the form that --serving_runtime names, and loaded again."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

from kerf.core.errors import ExportError
from kerf.core.quantized import Quantized
from kerf.core.workload import Workload
from kerf.evaluation.task import Predict
from kerf.nets.decoding import joined
from kerf.nets.folding import folded_for_inference, norms_as_constants
from kerf.nets.net import Net
from kerf.nets.speedups import in_float32
from kerf.targets.checking import compare
from kerf.targets.exporter import Exporter, ExportNotes
from kerf.targets.litert import LiteRT
from kerf.targets.litert.token_ids import text_layers
from kerf.targets.serving import onednn_ops, tflite
from kerf.targets.serving.low_memory import HeldIntegers
from kerf.targets.serving.publishing import REQUEST, sample_request
from kerf.targets.serving.saved_model import plain_name, write_saved_model
from kerf.targets.serving.session import PLAIN, one_pass, restored
from kerf.targets.serving.signatures import read_signatures
from kerf.targets.serving.storage import Stored, scaled
from kerf.targets.serving.timing_process import TIMING, Runner
from kerf.targets.serving.warm_up import write_warm_up
from kerf.targets.serving.workloads import in_tensorflow
from kerf.targets.serving.x86 import NARROWEST_CONVOLUTION, integer_products
from kerf.targets.serving.x86_choice import too_coarse
from kerf.targets.signature import SIGNATURE, served, trace
from kerf.utils.arrays import Array
from kerf.utils.console import Console

_VERSION = "1"


class PortableExporter(Exporter):
    """The weights are expanded to floats once, when the model is loaded."""

    def adopted(self, net: Net, inputs: Sequence[Array], console: Console) -> Net:
        return replace(net, signatures=read_signatures(self.options, joined(net), inputs, console))

    def write(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        folded, weights = folded_for_inference(net, quantized.weights)
        with norms_as_constants(folded):
            graph, notes = self._write(folded, path / _VERSION, replace(quantized, weights=weights))
        notes.notes.extend(f"not every server can run {op}" for op in unportable_ops(graph))
        ports = [served(port) for port in net.inputs]
        name = None if plain_name(net) == SIGNATURE else PLAIN
        path.with_name(REQUEST).write_text(sample_request(ports, name), "utf-8")
        try:
            net.predict([port.zeros() for port in net.inputs])
        except tf.errors.InvalidArgumentError:  # A server would not load the model.
            notes.notes.append(f"it has no warm-up, as the model refuses the zeros of {REQUEST}")
        else:
            write_warm_up(path / _VERSION, name or SIGNATURE, ports)
        return notes

    def _write(self, net: Net, folder: Path, quantized: Quantized) -> tuple[Any, ExportNotes]:
        """Write the SavedModel of a net whose BatchNorms are folded, and return its graph."""
        stored = _stored(net, quantized)
        return write_saved_model(folder, trace(net), net, stored), ExportNotes()

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        TIMING.prepare()
        return restored(path / _VERSION, *_names(net), threads)

    def runner(self, net: Net, path: Path, threads: int, inputs: Sequence[Array]) -> Runner:
        make = partial(one_pass, inputs, path.absolute() / _VERSION, *_names(net))
        return TIMING.runner(make, threads)

    def workload_runner(self, load: Workload, batch: int, threads: int) -> Runner:
        return TIMING.runner(partial(in_tensorflow, load, batch), threads)


class LowMemoryExporter(PortableExporter):
    def _write(self, net: Net, folder: Path, quantized: Quantized) -> tuple[Any, ExportNotes]:
        held = {
            path: HeldIntegers(form, tuple(net.weights[path].shape))
            for path, form in quantized.weights.items()
        }
        stored = {key: value for each in held.values() for key, value in each.stored().items()}
        notes = [] if held else ["only quantized weights stay compact in memory, and it has none"]
        graph = write_saved_model(folder, trace(net, held), net, stored)
        return graph, ExportNotes(notes)


class X86Exporter(PortableExporter):
    def _write(self, net: Net, folder: Path, quantized: Quantized) -> tuple[Any, ExportNotes]:
        if not onednn_ops.are_registered():
            raise ExportError(
                "this build of TensorFlow lacks oneDNN's integer kernels. Run Kerf on x86 Linux, "
                "or choose --serving_runtime portable"
            )
        if not (quantized.calibration or (quantized.dynamic and quantized.tolerance)):
            note = "it has no integer kernels, which need a quantizer and --activation_bits 8"
            return super()._write(net, folder, quantized)[0], ExportNotes([note])
        with in_float32(net):
            products = integer_products(net, quantized.weights)
            products = {p: each for p, each in products.items() if p not in quantized.unrounded}
            uneven = too_coarse(net, products, quantized)
            products = {path: each for path, each in products.items() if path not in uneven}
            function = trace(net, hooks=[(each.layer, each) for each in products.values()])
        checks = [onednn_ops.check] if products else []
        graph = write_saved_model(folder, function, net, _stored(net, quantized), checks)
        notes = [f"{path} stays float, as 7 bits are too few for its inputs" for path in uneven]
        if not products and not uneven:
            notes.append(
                "it has no integer kernels, which serve dense layers and convolutions of at least "
                f"{NARROWEST_CONVOLUTION} channels"
            )
        types = Counter("int8" if path in products else "float32" for path in quantized.weights)
        return graph, ExportNotes(notes, {"kernel_types": dict(types)}, bool(products))


class WithLiteRTExporter(PortableExporter):
    """The version folder also holds a model.tflite, and that is what is measured."""

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self._litert = LiteRT().exporter

    def write(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        if paths := list(text_layers(net)):
            raise ExportError(
                f"a server would send raw values, and LiteRT has no ops for {paths[0]!r}. Choose "
                "--serving_runtime portable"
            )
        tflite.check_ports(net)
        own, file = super().write(net, path, quantized), self._file(path)
        written = self._litert.write(net, file, quantized)
        tflite.prepare_for_server(file, net)
        notes = [*own.notes, *written.notes]
        if len(net.inputs) > 1:
            notes.append(
                "a server resizes the inputs of model.tflite one at a time, so it may refuse a "
                f"request whose shapes are not those of {REQUEST}"
            )
        return replace(
            written, notes=notes, float_variant=None, int8_variant=None, budgeted_bytes=None
        )

    def add_decoder(
        self, net: Net, path: Path, quantized: Quantized, written: ExportNotes
    ) -> ExportNotes:
        super().write(whole := joined(net), path, quantized)
        written = self._litert.add_decoder(net, self._file(path), quantized, written)
        tflite.prepare_for_server(self._file(path), whole)
        return written

    def check_spare(self, net: Net, path: Path, inputs: Sequence[Array]) -> None:
        outputs = restored(path / _VERSION, *_names(net), None)(inputs)
        compare(net, outputs, inputs, rounds_activations=False)

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        return self._litert.load(net, self._file(path), threads)

    def runner(self, net: Net, path: Path, threads: int, inputs: Sequence[Array]) -> Runner:
        return self._litert.runner(net, self._file(path), threads, inputs)

    def workload_runner(self, load: Workload, batch: int, threads: int) -> Runner:
        return self._litert.workload_runner(load, batch, threads)

    @staticmethod
    def _file(path: Path) -> Path:
        return path / _VERSION / LiteRT.filename


_FORMS = {
    "portable": PortableExporter,
    "low-memory": LowMemoryExporter,
    "x86": X86Exporter,
    "litert": WithLiteRTExporter,
}


def EXPORTER(options: Any) -> Exporter:
    return _FORMS[options.serving_runtime](options)


def unportable_ops(graph: Any) -> list[str]:
    """Return the ops that need XLA or a GPU. Only a layer of the user's own can bring them."""
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    found = {node.op for node in nodes if node.op.startswith(("Xla", "Cudnn", "PyFunc", "EagerPy"))}
    for node in nodes:
        if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
            found.add("a function compiled with XLA")
        if "data_format" in node.attr and node.attr["data_format"].s.startswith(b"NC"):
            found.add(f"{node.op} with channels first")
    return sorted(found)


def _stored(net: Net, quantized: Quantized) -> dict[int, Stored]:
    weights = ((net.weights[path], form) for path, form in quantized.weights.items())
    return {id(weight.handle): scaled(form, tuple(weight.shape)) for weight, form in weights}


def _names(net: Net) -> tuple[list[str], list[str]]:
    return [port.name for port in net.inputs], [port.name for port in net.outputs]
