"""A server with --prefer_tflite_model runs the version folder's model.tflite.

It ignores the file's own signatures, and reads a table of SignatureDefs from its metadata.
"""

from pathlib import Path
from typing import Any

import tensorflow as tf
from flatbuffers import flexbuffers

from kerf.core.errors import ExportError
from kerf.nets.net import Net
from kerf.targets.litert.integer.flatbuffer import File
from kerf.targets.signature import SIGNATURE, served

METADATA = "signature_defs_metadata"
_PORT_TYPES = ("float32", "int8", "uint8", "int16", "int32", "int64", "bool", "string")


def check_ports(net: Net) -> None:
    for port in map(served, (*net.inputs, *net.outputs)):
        if port.dtype not in _PORT_TYPES or (port.is_text and port.shape and port in net.inputs):
            raise ExportError(
                f"a server can't pass {port.name!r}, which is {port.dtype} of shape "
                f"{(None, *port.shape)}, to LiteRT. Choose --serving_runtime portable"
            )


def prepare_for_server(path: Path, net: Net) -> None:
    """Add the signature, and give the inputs the shapes of the warm-up request."""
    file = File(path.read_bytes())
    (own,) = file.model.signatureDefs
    tensors = file.model.subgraphs[own.subgraphIndex].tensors
    signature = tf.compat.v1.MetaGraphDef().signature_def[SIGNATURE]
    signature.method_name = tf.saved_model.PREDICT_METHOD_NAME
    for ports, entries, infos in (
        (net.inputs, own.inputs, signature.inputs),
        (net.outputs, own.outputs, signature.outputs),
    ):
        by_name = {entry.name.decode(): tensors[entry.tensorIndex] for entry in entries}
        for port in map(served, ports):
            info, tensor = infos[port.name], by_name[port.name]
            info.name, info.dtype = tensor.name, tf.as_dtype(port.dtype).as_datatype_enum
            info.tensor_shape.CopyFrom(tf.TensorShape((None, *port.shape)).as_proto())
            if entries is own.inputs:
                tensor.shape = port.zeros().shape
    path.write_bytes(file.finished({METADATA: _table(signature)}))


def _table(signature: Any) -> bytes:
    """The library writes a string only from text, so the bytes are put in afterwards."""
    content = signature.SerializeToString(deterministic=True)
    blank = "\1" * len(content)
    return bytes(flexbuffers.Dumps({SIGNATURE: blank})).replace(blank.encode(), content)
