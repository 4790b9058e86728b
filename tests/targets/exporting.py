"""These helpers write a model's files directly, with no search and no calibration of weights."""

import dataclasses

import numpy as np

from kerf.core.quantized import Integers, Quantized, integer_limits
from kerf.nets.kernels import find_kernels
from kerf.targets.checking import write_checked
from kerf.targets.serving import Serving
from tests.helpers import subject_for


def net_of(model, inputs):
    """Return the model as Kerf holds it, and a batch for it."""
    subject = subject_for(model, {"x_train": inputs})
    return subject.net, subject.data.train.take(slice(16)).inputs


def rounded(net, bits=8, calibration=None):
    """Round each kernel in place, to the nearest step of each output channel."""
    weights = {}
    for kernel in find_kernels(net)[0]:
        values = kernel.variable.numpy()
        peaks = np.abs(values).max(tuple(range(values.ndim - 1)), keepdims=True)
        scales = np.maximum(peaks, 1e-6) / np.float32(integer_limits(bits)[1])
        weights[kernel.path] = Integers(np.rint(values / scales).astype(np.int8), scales)
        kernel.variable.assign(weights[kernel.path].floats())
    return Quantized(weights, calibration=[calibration] if calibration else ())


def serve(net, inputs, folder, quantized=None, form="portable"):
    """Return the loaded file, its largest error and its notes."""
    target = Serving(dataclasses.replace(Serving.Options(), serving_runtime=form))
    return write_checked(target, net, folder, inputs, quantized)
