"""serving/1/: a SavedModel for TF-Serving."""

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from kerf.core.task import Predict
from kerf.exporters.base import Exporter
from kerf.nets.net import Net
from kerf.utils.arrays import Array

SIGNATURE = "serving_default"


def write_saved_model(net: Net, folder: Path) -> None:
    def serve(*inputs: Any) -> dict[str, Any]:
        return dict(zip((port.name for port in net.outputs), net(inputs), strict=True))

    # Tracking the Keras model itself would store every weight twice.
    module = tf.Module()
    module.weights = [variable.value for variable in net.model.variables]
    function = tf.function(serve, input_signature=net.specs, autograph=False)
    tf.saved_model.save(module, str(folder), {SIGNATURE: function.get_concrete_function()})


def session_config(threads: int | None) -> Any:
    config = tf.compat.v1.ConfigProto()
    if threads:
        config.intra_op_parallelism_threads = threads
        config.inter_op_parallelism_threads = -1  # Run on the caller's thread.
    return config


class SavedModel(Exporter):
    filename = "serving"
    timed = True

    def write(self, net: Net, path: Path) -> list[str]:
        write_saved_model(net, path / "1")
        return []

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        # A session restores what the server would; tf.saved_model.load hides untracked variables.
        session = tf.compat.v1.Session(graph=tf.Graph(), config=session_config(threads))
        with session.graph.as_default():
            graph = tf.compat.v1.saved_model.load(session, ["serve"], str(path / "1"))
        signature = graph.signature_def[SIGNATURE]
        feeds = [signature.inputs[port.name].name for port in net.inputs]
        fetches = [signature.outputs[port.name].name for port in net.outputs]

        def predict(inputs: Sequence[Array]) -> list[Array]:
            return session.run(fetches, dict(zip(feeds, inputs, strict=True)))

        weakref.finalize(predict, session.close)
        return predict
