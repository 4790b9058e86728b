"""A SavedModel is loaded into a session, as a server loads it."""

import tempfile
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.util import deprecation

from kerf.evaluation.task import Predict
from kerf.targets.signature import SIGNATURE
from kerf.utils.arrays import Array

PLAIN = "kerf_tensors"
"""This signature takes the model's own inputs, where clients use the default one otherwise."""


def session_config(threads: int | None) -> tf.compat.v1.ConfigProto:
    """Every file is checked and timed on the CPU, so that their figures can be compared."""
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    if threads:
        config.intra_op_parallelism_threads = threads
        config.inter_op_parallelism_threads = -1  # Run on the caller's thread.
    return config


def restored(
    version: Path, inputs: Sequence[str], outputs: Sequence[str], threads: int | None
) -> Predict:
    """Return a function from these inputs to these outputs of the signature."""
    # TensorFlow takes a checkpoint's path for a pattern, so it can't find one in `run[1]`.
    scratch = tempfile.TemporaryDirectory(prefix="kerf-")
    (link := Path(scratch.name) / "model").symlink_to(version.absolute())
    session = tf.compat.v1.Session(graph=tf.Graph(), config=session_config(threads))
    with session.graph.as_default(), deprecation.silence():
        graph = tf.compat.v1.saved_model.load(session, [tf.saved_model.SERVING], str(link))
    signature = graph.signature_def[PLAIN if PLAIN in graph.signature_def else SIGNATURE]
    feeds = [signature.inputs[name].name for name in inputs]
    fetches = [signature.outputs[name].name for name in outputs]

    def predict(values: Sequence[Array]) -> list[Array]:
        return session.run(fetches, dict(zip(feeds, values, strict=True)))

    weakref.finalize(predict, scratch.cleanup)
    weakref.finalize(predict, session.close)
    return predict


def one_pass(values: Sequence[Array], *args: Any) -> Callable[[], object]:
    """Return a call, on these values, of what `restored` gives for the other arguments."""
    return partial(restored(*args), values)
