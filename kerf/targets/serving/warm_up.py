"""TF-Serving runs the warm-up request before it takes traffic.

The file is one TFRecord with a `PredictionLog`. That is six fields of protobuf, which is less to
keep right than a dependency on tensorflow-serving-api, whose version is tied to TensorFlow's.
"""

from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from kerf.core.data import Port

WARM_UP = "assets.extra/tf_serving_warmup_requests"


def write_warm_up(version: Path, signature: str, inputs: Sequence[Port]) -> None:
    """Write a request of zeros, so that no sample of the user's data travels with the model."""
    request = _field(1, _field(3, signature.encode()))  # model_spec.signature_name
    for port in inputs:
        tensor = tf.make_tensor_proto(port.zeros().ravel()[0], port.dtype, port.zeros().shape)
        request += _field(2, _field(1, port.name.encode()) + _field(2, tensor.SerializeToString()))
    (version / WARM_UP).parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(version / WARM_UP)) as writer:
        writer.write(_field(6, _field(1, request)))  # predict_log.request


def _field(number: int, content: bytes) -> bytes:
    """Encode a protobuf field: its tag, its length in groups of seven bits, and its content."""
    length, groups = len(content), []
    while length > 127:
        groups.append(length & 127 | 128)
        length >>= 7
    return bytes([number << 3 | 2, *groups, length]) + content
