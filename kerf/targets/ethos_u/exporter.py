"""Vela compiles model.tflite. The NPU's file can't run here, so its source is what is scored."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from kerf.core.quantized import Quantized
from kerf.core.report import FileReport
from kerf.core.workload import Workload
from kerf.evaluation.task import Predict
from kerf.nets.net import Net
from kerf.targets.ethos_u import COMPILED, USUAL
from kerf.targets.ethos_u.vela import Compiled, compile_for
from kerf.targets.exporter import Exporter, ExportNotes
from kerf.targets.litert import LiteRT
from kerf.targets.litert.integer.flatbuffer import File
from kerf.targets.litert.workloads import add_convolution
from kerf.targets.micro import SOURCES
from kerf.targets.micro.exporter import as_ports
from kerf.targets.micro.integer_file import integer_file
from kerf.targets.micro.sources import write_sources
from kerf.utils.arrays import Array

_BOOKKEEPING = 2048
"""TFLite Micro's own records take less than this of the arena for each op that it runs."""
_LOADS_A_FILE = 64
"""Vela takes a second to start, and minutes to schedule some hundreds of ops at once."""
_ESTIMATED = "This is an estimate: Vela's SRAM, and room for the interpreter's own records."


class EthosUExporter(Exporter):
    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self._accelerator = options.accelerator or USUAL

    def write(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        # Vela takes no int4 tensor, and its coder finds the few values that such a kernel has.
        file = integer_file(net, path, quantized, False, self.options.include_samples)
        compiled, least_ram = self._compiled(file.content)
        path.write_bytes(file.content)
        path.with_name(COMPILED).write_bytes(compiled.content)
        result = File(compiled.content)
        names = [result.name(op) for graph in result.model.subgraphs for op in graph.operators]
        inputs = as_ports(File(file.content), file.sample)
        arena = (compiled.sram + _BOOKKEEPING * len(names), _ESTIMATED)
        vector = (inputs, _by_reference_kernels(file.content, inputs))
        write_sources(path.with_name(SOURCES), compiled.content, arena, *vector)
        on_cpu = Counter(name for name in names if name != "CUSTOM")
        figures: FileReport = {
            "accelerator": self._accelerator,
            "compiled_bytes": len(compiled.content),
            "flash_bytes": compiled.flash,
            "ram_bytes": compiled.sram,
            "cycles": compiled.cycles,
            "estimated_ms": 1000 * compiled.cycles / compiled.hertz,
            "cpu_ops": dict(on_cpu),
        }
        notes = list(file.notes)
        if on_cpu:
            notes.append(
                f"Vela leaves {on_cpu.total()} op(s) to the CPU, and counts neither their cycles "
                f"nor their weights: {', '.join(on_cpu)}"
            )
        return ExportNotes(
            notes,
            file.figures | figures,
            rounds_activations=True,
            integers_demanded=True,
            budgeted_bytes=compiled.flash,
            least_ram=least_ram,
        )

    def _compiled(self, content: bytes) -> tuple[Compiled, int]:
        """Return the fastest schedule within --max_ram, and the least SRAM of any."""
        build = partial(compile_for, self._accelerator, content)
        if not (most := self.options.max_ram):
            return (fastest := build()), fastest.sram
        fastest, smallest = build("--arena-cache-size", str(most)), build("--optimise", "Size")
        chosen = fastest if fastest.sram <= max(most, smallest.sram) else smallest
        return chosen, min(fastest.sram, smallest.sram)

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        return LiteRT().exporter.load(net, path, threads)

    def simulate(self, loads: Sequence[Workload]) -> list[float]:
        starts = range(0, len(loads), _LOADS_A_FILE)
        return [ms for at in starts for ms in self._side_by_side(loads[at : at + _LOADS_A_FILE])]

    def _side_by_side(self, loads: Sequence[Workload]) -> list[float]:
        (graph,) = (file := File()).model.subgraphs
        for index, load in enumerate(loads):
            # A trained kernel's values spread over about a quarter of its grid to either side.
            operator = add_convolution(file, load._replace(bits=8), 1, spread=2 ** (load.bits - 3))
            graph.inputs.append(operator.inputs[0])
            graph.outputs.append(operator.outputs[0])
            graph.tensors[operator.outputs[0]].name = f"load{index}"
        compiled = compile_for(
            self._accelerator, file.finished(), "--tensor-allocator", "LinearAlloc"
        )
        cycles = (compiled.cycles_by_output[f"load{index}"] for index in range(len(loads)))
        return [1000 * each / compiled.hertz for each in cycles]


EXPORTER = EthosUExporter


def _by_reference_kernels(content: bytes, inputs: Sequence[Array]) -> list[Array]:
    """The NPU is made to give the same bits as these kernels."""
    kernels = OpResolverType.BUILTIN_REF
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    for port, values in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(port["index"], values)
    interpreter.invoke()
    return [np.array(interpreter.get_tensor(x["index"])) for x in interpreter.get_output_details()]
