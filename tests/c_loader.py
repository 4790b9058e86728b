"""Loads and runs a SavedModel through the C++ loader that TF-Serving uses."""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


class Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("length", c_size_t), ("free", c_void_p))


class Served:
    def __init__(self, folder):
        if sys.platform != "linux":
            pytest.skip("the loader's library has another name here")
        self._library = ctypes.CDLL(str(Path(tf.__file__).parent / "libtensorflow_cc.so.2"))
        self._status, self._graph = self._call("NewStatus"), self._call("NewGraph")
        meta, tags = self._call("NewBuffer"), (c_char_p * 1)(b"serve")
        options, path = self._call("NewSessionOptions"), str(folder).encode()
        self._session = self._checked(
            "LoadSessionFromSavedModel", options, None, path, tags, 1, self._graph, meta
        )
        buffer = ctypes.cast(meta, POINTER(Buffer)).contents
        content = ctypes.string_at(buffer.data, buffer.length)
        self.meta_graph = tf.compat.v1.MetaGraphDef.FromString(content)
        self.signature = self.meta_graph.signature_def["serving_default"]

    def __call__(self, inputs):
        fetches = dict(self.signature.outputs)
        values = (c_void_p * len(inputs))(*map(self._tensor, inputs.values()))
        results = (c_void_p * len(fetches))()
        given = self._outputs([self.signature.inputs[name] for name in inputs])
        wanted = self._outputs(list(fetches.values()))
        sides = (given, values, len(inputs), wanted, results, len(fetches))
        self._checked("SessionRun", self._session, None, *sides, None, 0, None)
        return dict(zip(fetches, (self._array(c_void_p(r)) for r in results), strict=True))

    def _call(self, name, *arguments, gives=c_void_p):
        function = self._library[f"TF_{name}"]
        function.restype = gives
        return c_void_p(function(*arguments)) if gives is c_void_p else function(*arguments)

    def _checked(self, name, *arguments):
        result = self._call(name, *arguments, self._status)
        failed = self._call("GetCode", self._status, gives=c_int)
        assert not failed, self._call("Message", self._status, gives=c_char_p)
        return result

    def _outputs(self, infos):
        names = [info.name.encode().split(b":") for info in infos]
        found = [(self._call("GraphOperationByName", self._graph, n), int(i)) for n, i in names]
        return (Output * len(found))(*found)

    def _tensor(self, array):
        shape, kind = (
            (c_int64 * array.ndim)(*array.shape),
            tf.as_dtype(array.dtype).as_datatype_enum,
        )
        tensor = self._call("AllocateTensor", kind, shape, array.ndim, c_size_t(array.nbytes))
        ctypes.memmove(self._call("TensorData", tensor), array.tobytes(), array.nbytes)
        return tensor

    def _array(self, tensor):
        rank = self._call("NumDims", tensor, gives=c_int)
        shape = [self._call("Dim", tensor, axis, gives=c_int64) for axis in range(rank)]
        dtype = tf.as_dtype(self._call("TensorType", tensor, gives=c_int)).as_numpy_dtype
        size = self._call("TensorByteSize", tensor, gives=c_size_t)
        content = ctypes.string_at(self._call("TensorData", tensor), size)
        return np.frombuffer(content, dtype).reshape(shape)
