"""serving/1/ is written here, and loaded again in a session."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerf.core.quantized import Integers, Quantized
from kerf.core.workload import Workload
from kerf.evaluation.task import Predict
from kerf.nets.net import Net
from kerf.nets.portable import portable
from kerf.targets.exporter import Exporter, ExportNotes
from kerf.targets.serving.publishing import REQUEST, sample_request
from kerf.targets.serving.stock_kernels import Runner, on_stock_kernels
from kerf.targets.serving.warm_up import write_warm_up
from kerf.targets.serving.workloads import in_tensorflow, session_config
from kerf.utils.arrays import Array

SIGNATURE = "serving_default"


class _StoredIntegers(tf.Module):
    """This keeps a weight as int8, two values to a byte where they fit. Each call scales it."""

    def __init__(self, form: Integers) -> None:
        super().__init__()
        self._shape, self._packed = tf.TensorShape(form.values.shape), form.fits_nibbles
        values = form.values
        if self._packed:
            high, low = np.resize(values, (2, -(-values.size // 2))).astype(np.int16)
            values = (high * 16 + low + 8).astype(np.int8)
        self.values = tf.Variable(values, trainable=False)
        self.scales = tf.Variable(form.scales, trainable=False)

    def floats(self) -> Any:
        values = tf.cast(self.values, tf.float32)
        if self._packed:
            high = tf.floor(values / 16)
            values = tf.concat([high, values - 16 * high - 8], 0)[: self._shape.num_elements()]
        return tf.reshape(values, self._shape) * self.scales


def write_saved_model(net: Net, folder: Path, integers: Mapping[str, Integers]) -> Any:
    """Write a SavedModel, and return the GraphDef of its signature."""
    stored = [(net.weights[path], _StoredIntegers(form)) for path, form in integers.items()]

    def serve(*inputs: Any) -> dict[str, Any]:
        values = [(weight, tf.reshape(form.floats(), weight.shape)) for weight, form in stored]
        with keras.StatelessScope(values) if values else nullcontext():
            pairs = zip(net.outputs, net(inputs), strict=True)
            return {port.name: tf.cast(output, port.dtype) for port, output in pairs}

    with portable(net):
        function = tf.function(serve, autograph=False).get_concrete_function(*net.specs)
    # Only what inference reads. Tracking the Keras model would store every weight twice.
    module = tf.Module()
    module.weights = list(function.variables)
    tf.saved_model.save(module, str(folder), {SIGNATURE: function})
    return function.graph.as_graph_def()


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


class ServingExporter(Exporter):
    def write(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        graph = write_saved_model(net, path / "1", quantized.weights)
        write_warm_up(path / "1", SIGNATURE, net.inputs)
        path.with_name(REQUEST).write_text(sample_request(net.inputs), "utf-8")
        return ExportNotes([f"not every server can run {op}" for op in unportable_ops(graph)])

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        return _restored(path, *_names(net), threads)

    def runner(self, net: Net, path: Path, threads: int, inputs: Sequence[Array]) -> Runner:
        return on_stock_kernels(_runner, inputs, path.absolute(), *_names(net), threads)

    def workload_runner(self, load: Workload, batch: int, threads: int) -> Runner:
        return on_stock_kernels(in_tensorflow, load, batch, threads)


EXPORTER = ServingExporter


def _names(net: Net) -> tuple[list[str], list[str]]:
    return [port.name for port in net.inputs], [port.name for port in net.outputs]


def _runner(inputs: Sequence[Array], *args: Any) -> Runner:
    return partial(_restored(*args), inputs)


def _restored(path: Path, inputs: list[str], outputs: list[str], threads: int | None) -> Predict:
    # A session restores what the server would; tf.saved_model.load hides untracked variables.
    session = tf.compat.v1.Session(graph=tf.Graph(), config=session_config(threads))
    with session.graph.as_default():
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(path / "1"))
    signature = graph.signature_def[SIGNATURE]
    feeds = [signature.inputs[name].name for name in inputs]
    fetches = [signature.outputs[name].name for name in outputs]

    def predict(values: Sequence[Array]) -> list[Array]:
        return session.run(fetches, dict(zip(feeds, values, strict=True)))

    weakref.finalize(predict, session.close)
    return predict
