"""A .tflite file is run here, on the model's inputs and for answers in the model's units."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from kerf.evaluation.task import Predict
from kerf.nets.net import Net
from kerf.targets.litert.integer.flatbuffer import File
from kerf.targets.litert.integer.support import to_levels
from kerf.targets.signature import SIGNATURE, as_served
from kerf.utils.arrays import Array, one_by_one


def loaded(content: bytes, net: Net, threads: int | None = None) -> Predict:
    return predictor(net, Interpreter(model_content=content, num_threads=threads or cores()))


def exposed(file: File, net: Net, tensors: Iterable[int]) -> Predict:
    """Return a function that gives these tensors of the main graph. The file is used up."""
    graph, tensors = file.model.subgraphs[0], list(tensors)
    graph.outputs = list(dict.fromkeys([*map(int, graph.outputs), *tensors]))
    places = {tensor: place for place, tensor in enumerate(graph.outputs)}
    interpreter = Interpreter(model_content=file.finished(), num_threads=cores())
    details = interpreter.get_output_details()
    return predictor(net, interpreter, [details[places[tensor]] for tensor in tensors])


def predictor(net: Net, interpreter: Any, fetches: Sequence[Any] | None = None) -> Predict:
    """`fetches` has the details of the tensors to return in place of the model's outputs."""
    runner = interpreter.get_signature_runner(SIGNATURE)
    feeds = [runner.get_input_details()[port.name] for port in net.inputs]
    if fetches is None:
        fetches = [runner.get_output_details()[port.name] for port in net.outputs]
    del runner
    shapes: list[tuple[int, ...]] = []

    def predict(inputs: Sequence[Array]) -> list[Array]:
        if shapes != [values.shape for values in inputs]:
            shapes[:] = [values.shape for values in inputs]
            for feed, shape in zip(feeds, shapes, strict=True):
                interpreter.resize_tensor_input(feed["index"], shape)
            interpreter.allocate_tensors()
        for port, feed, values in zip(net.inputs, feeds, inputs, strict=True):
            if port.pixels and feed["dtype"] == np.uint8 and feed["quantization"][0]:
                values = (values - port.pixels.offset) / port.pixels.scale
            given = encoded(as_served(values), *feed["quantization"], dtype=feed["dtype"])
            interpreter.set_tensor(feed["index"], given)
        interpreter.reset_all_variables()  # A fused LSTM keeps its state.
        interpreter.invoke()
        return [
            decoded(interpreter.get_tensor(fetch["index"]), *fetch["quantization"])
            for fetch in fetches
        ]

    def predict_each(inputs: Sequence[Array]) -> list[Array]:
        answers = zip(*map(predict, one_by_one(inputs)), strict=True)
        return [np.concatenate([np.atleast_1d(x) for x in parts]) for parts in answers]

    return predict_each if has_fixed_batch(interpreter) else predict


def has_fixed_batch(interpreter: Any) -> bool:
    return bool(interpreter.get_input_details()[0]["shape_signature"][0] == 1)


def cores() -> int:
    """Count the cores that this process may use. Threads beyond them spin and slow the rest."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def encoded(values: Array, scale: float, zero_point: int, *, dtype: Any = np.int8) -> Array:
    """Quantize values for an input with this scale and zero point. A float one has no scale."""
    return to_levels(values, scale, zero_point, dtype) if scale else values


def decoded(values: Array, scale: float, zero_point: int) -> Array:
    return (values.astype(np.float32) - zero_point) * scale if scale else values
