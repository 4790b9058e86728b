"""micro/ has what a firmware project compiles: the model, its op resolver and a test vector."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kerf.targets.litert.integer.flatbuffer import File, dtype_of
from kerf.targets.micro.operators import resolver_method
from kerf.utils.arrays import Array

_TYPES = {"float32": "float", "bool": "uint8_t"}
_HEADER = """\
/* Written by Kerf. {about} */
#ifndef KERF_{name}_H_
#define KERF_{name}_H_

{body}

#endif
"""
_IN_C = """\
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{}

#ifdef __cplusplus
}}
#endif"""
_MODEL = """\
#include "model.h"

#if defined(__GNUC__)
__attribute__((aligned(16)))
#else
_Alignas(16)
#endif
{}
"""
_RESOLVER = """\
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

using KerfOpResolver = tflite::MicroMutableOpResolver<{count}>;

inline TfLiteStatus KerfAddOps(KerfOpResolver& resolver) {{
{calls}
  return kTfLiteOk;
}}"""


def write_sources(
    folder: Path,
    content: bytes,
    arena: tuple[int, str],
    inputs: Sequence[Array],
    outputs: Sequence[Array],
) -> None:
    """`arena` has the size and a sentence on where it is from. The arrays are the test vector."""
    file = File(content)
    graph = file.model.subgraphs[0]
    sides = {"INPUT": (graph.inputs, inputs), "OUTPUT": (graph.outputs, outputs)}
    model = _array("kerf_model", np.frombuffer(content, np.uint8))
    lines = [f"#define KERF_MODEL_BYTES {len(content)}", _declared(model), ""]
    lines += [f"/* {arena[1]} */", f"#define KERF_ARENA_BYTES {arena[0]}", ""]
    lines += ["/* Ports are in the model's order. A real value is SCALE * (level - ZERO_POINT). */"]
    vectors = []
    for side, (tensors, arrays) in sides.items():
        for index, (tensor, values) in enumerate(zip(tensors, arrays, strict=True)):
            lines += _port(f"KERF_{side}_{index}", graph.tensors[tensor])
            vectors.append(_array(f"kerf_test_{side.lower()}_{index}", values))
    operators = (op for each in file.model.subgraphs for op in each.operators)
    # The only custom op that Kerf writes is the NPU's.
    methods = sorted({resolver_method(file.name(op)) or "AddEthosU" for op in operators})
    calls = "\n".join(f"  TF_LITE_ENSURE_STATUS(resolver.{method}());" for method in methods)
    headers = {
        "model": (
            "This is the model, with its arena and its ports.",
            _IN_C.format("\n".join(lines)),
        ),
        "test_vector": (
            "For these inputs, the reference kernels give these outputs.",
            _IN_C.format("\n".join(map(_declared, vectors))),
        ),
        "op_resolver": (
            "This adds the ops that the model needs.",
            _RESOLVER.format(count=len(methods), calls=calls),
        ),
    }
    texts = {
        f"{name}.h": _HEADER.format(about=about, name=name.upper(), body=body)
        for name, (about, body) in headers.items()
    }
    texts["model.c"] = _MODEL.format(model)
    texts["test_vector.c"] = "\n\n".join(['#include "test_vector.h"', *vectors]) + "\n"
    folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text, "ascii")


def _port(prefix: str, tensor: Any) -> list[str]:
    shape = " x ".join(map(str, tensor.shape))
    lines = [
        f"#define {prefix}_SIZE {np.prod(tensor.shape)} /* {dtype_of(tensor).name}, {shape} */"
    ]
    if (numbers := tensor.quantization) and numbers.scale is not None:
        lines.append(f"#define {prefix}_SCALE {numbers.scale[0]:.9e}f")
        lines.append(f"#define {prefix}_ZERO_POINT ({numbers.zeroPoint[0]})")
    return lines


def _array(name: str, values: Array) -> str:
    kind = _TYPES.get(values.dtype.name, f"{values.dtype.name}_t")
    numbers = (values.astype(int) if values.dtype == bool else values).ravel().tolist()
    rows = (",".join(map(str, numbers[at : at + 20])) for at in range(0, len(numbers), 20))
    body = textwrap.indent(",\n".join(rows), "  ")
    return f"const {kind} {name}[{values.size}] = {{\n{body}\n}};"


def _declared(definition: str) -> str:
    return f"extern {definition.partition(' = ')[0]};"
