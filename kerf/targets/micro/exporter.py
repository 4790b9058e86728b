"""model.tflite is arranged for a small arena, then measured and scored in TFLite Micro."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kerf.core.quantized import Quantized
from kerf.evaluation.task import Predict
from kerf.nets.net import Net
from kerf.targets.exporter import Exporter, ExportNotes
from kerf.targets.litert.integer.flatbuffer import File, dtype_of
from kerf.targets.litert.ports import affine_of
from kerf.targets.litert.running import cores, decoded, encoded
from kerf.targets.micro import SOURCES
from kerf.targets.micro.arena import arrangements
from kerf.targets.micro.integer_file import integer_file
from kerf.targets.micro.interpreter import Interpreter
from kerf.targets.micro.sources import write_sources
from kerf.targets.signature import as_served
from kerf.utils.arrays import Array

_SAMPLES_A_PROCESS = 32
"""The reference kernels are slow, so a batch is shared among processes that get this many."""
_MEASURED = "This is the least that TFLite Micro's reference kernels took on a 64-bit host."


class _Arranged(NamedTuple):
    content: bytes
    arena: int


class MicroExporter(Exporter):
    def write(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        interpreter, most = Interpreter(), self.options.max_ram
        # Bytes are then free, and int4 kernels are the last thing that could be given up for RAM.
        may_widen = most and not self.options.max_bytes
        for nibbles in (True, False) if may_widen else (True,):
            file = integer_file(net, path, quantized, nibbles, self.options.include_samples)
            forms = [_Arranged(x, interpreter.least_arena(x)) for x in arrangements(file.content)]
            least = min(forms, key=lambda form: form.arena)
            if not most or least.arena <= most or "int4" not in file.figures["kernel_types"]:
                break
        if most:
            content, arena = next((form for form in forms if form.arena <= most), least)
        else:
            content, arena = min(forms, key=lambda form: form.arena + len(form.content))
        path.write_bytes(content)
        interpreter.load(content)
        inputs = as_ports(File(content), file.sample)
        vector = (inputs, interpreter.run(inputs))
        write_sources(path.with_name(SOURCES), content, (arena, _MEASURED), *vector)
        figures = file.figures | {"ram_bytes": arena}
        return ExportNotes(
            file.notes,
            figures,
            rounds_activations=True,
            integers_demanded=True,
            least_ram=least.arena,
        )

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        content, interpreters = path.read_bytes(), list[Interpreter]()
        graph = (file := File(content)).model.subgraphs[0]

        def predict(inputs: Sequence[Array]) -> list[Array]:
            count = min(threads or cores(), max(len(inputs[0]) // _SAMPLES_A_PROCESS, 1))
            while len(interpreters) < count:
                interpreters.append(Interpreter())
                interpreters[-1].load(content)
            parts = zip(*(np.array_split(x, count) for x in as_ports(file, inputs)), strict=True)
            with ThreadPoolExecutor(count) as pool:
                answers = zip(*pool.map(Interpreter.run, interpreters, parts), strict=True)
            pairs = zip(answers, graph.outputs, strict=True)
            return [decoded(np.concatenate(x), *affine_of(graph.tensors[t])) for x, t in pairs]

        return predict


EXPORTER = MicroExporter


def as_ports(file: File, inputs: Sequence[Array]) -> list[Array]:
    """Return the model's inputs in the types and on the scales of the file's."""
    graph = file.model.subgraphs[0]
    tensors = (graph.tensors[index] for index in graph.inputs)
    pairs = zip(inputs, tensors, strict=True)
    return [
        encoded(as_served(x), *affine_of(t), dtype=dtype_of(t)).astype(dtype_of(t))
        for x, t in pairs
    ]
