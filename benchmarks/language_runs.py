"""SmolLM2-135M is scored on llama.cpp's windows: a file's graph, or the float Keras model.

Usage: python -m benchmarks.language_runs FILE_OR_keras WINDOWS_FILE OUT_FOLDER
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.harness import Record
from benchmarks.llama_cpp import MODEL, WINDOW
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


def main(source: str, windows: Any) -> Record:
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
    figures = main(sys.argv[1], np.load(sys.argv[2]))
    Path(sys.argv[3], "report.json").write_text(json.dumps(figures))
