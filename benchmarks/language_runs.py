"""SmolLM2-135M is scored on llama.cpp's windows: a file's graph, or the float Keras model.

Usage: python -m benchmarks.language_runs SOURCE WINDOWS_FILE OUT_FOLDER

The source is a file, `keras`, or `nearest` for the speed at 4 bits.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.harness import Record
from benchmarks.llama_cpp import MODEL, THREADS, WINDOW
from kerf.cli import configure_process


def _perplexity(logits: Any, windows: Any) -> float:
    losses = []
    for tokens in windows.astype(np.int32):
        rows = np.asarray(logits(np.ones_like(tokens)[None], tokens[None]))[0, WINDOW // 2 : -1]
        rows = rows - rows.max(-1, keepdims=True)
        wanted = rows[np.arange(len(rows)), tokens[WINDOW // 2 + 1 :]]
        losses.append(np.log(np.exp(rows).sum(-1)) - wanted)
    return float(np.exp(np.mean(losses)))


def _of_keras(windows: Any) -> Record:
    """The time of `generate` is that of its second call, less the time for the prompt alone."""
    import tensorflow as tf

    from kerf.nets.hub.presets import load_preset

    model = load_preset(f"hf://{MODEL}", allow_code=False).model
    call = tf.function(lambda mask, tokens: model({"padding_mask": mask, "token_ids": tokens}))
    perplexity, model.preprocessor, seconds = _perplexity(call, windows), None, []
    model.compile(sampler="greedy")
    for known in (128, 128, 191):
        given = {"token_ids": windows[:1, :192], "padding_mask": np.arange(192)[None] < known}
        start = time.perf_counter()
        model.generate(given, stop_token_ids=None)
        seconds.append(time.perf_counter() - start)
    return {"perplexity": perplexity, "decode": 63 / (seconds[1] - seconds[2])}


def _at_4_bits(out: Path) -> Record:
    """A file's speed doesn't depend on its values, so its weights are only rounded to nearest."""
    import litert_lm

    from kerf.core.quantized import Integers, Quantized
    from kerf.learners.quantization.grids import Sharing
    from kerf.nets.hub.presets import load_preset
    from kerf.nets.kernels import find_kernels
    from kerf.nets.language.rotation import rotated
    from kerf.nets.net import Net
    from kerf.targets.litert_lm import LiteRTLM

    (model, preprocessor), target = load_preset(f"hf://{MODEL}", allow_code=False), LiteRTLM()
    net = target.exporter.opened(Net.around(model), [np.ones((1, 4), np.int32)] * 2)
    assert net is not None and net.origin is not None
    net, forms = replace(net, origin=replace(net.origin, preprocessor=preprocessor)), {}
    net = rotated(net, [kernel.path for kernel in find_kernels(net)[0]])
    for kernel in find_kernels(net)[0]:
        sharing = Sharing.of(kernel.layout, "bucket", target.group_size(kernel, 4) or 0)
        values = kernel.variable.numpy().reshape(sharing.shape)
        scales = np.abs(values).max(sharing.shared, keepdims=True) / 7 + 1e-9
        forms[kernel.path] = Integers(np.rint(values / scales).astype(np.int8), scales)
    target.exporter.write(net, path := out / target.filename, Quantized(forms))
    given = (str(path), litert_lm.Backend.CPU(thread_count=THREADS), 128, 64)
    runs = [litert_lm.Benchmark(*given, cache_dir=":nocache").run() for _ in range(3)]
    return {
        "kind": "int4 groups",
        "megabytes": path.stat().st_size / 1e6,
        "prefill": np.mean([run.last_prefill_tokens_per_second for run in runs]),
        "decode": np.mean([run.last_decode_tokens_per_second for run in runs]),
    }


def main(source: str, windows: Any, out: Path) -> Record:
    if source == "nearest":
        return _at_4_bits(out)
    if source == "keras":
        return _of_keras(windows)
    from kerf.targets.litert_lm import LiteRTLM

    ports: Any = SimpleNamespace(
        inputs=[SimpleNamespace(name=x) for x in ("padding_mask", "token_ids")]
    )
    predict = LiteRTLM().exporter.load(ports, Path(source))
    return {"perplexity": _perplexity(lambda *given: predict(given)[0], windows)}


if __name__ == "__main__":
    configure_process(verbose=False)
    figures = main(sys.argv[1], np.load(sys.argv[2]), Path(sys.argv[3]))
    Path(sys.argv[3], "report.json").write_text(json.dumps(figures))
