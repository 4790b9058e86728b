"""This suite measures KerasHub's pretrained models, with no fine-tuning and one seed.

Usage: python -m benchmarks.hub OUT_FOLDER FILE..., which times .tflite files at 32 tokens.
"""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Record, markdown

_TOKENS = 32
_LITERT = {"exports": "litert"}
_QUANTIZE, _SPARSE = {"learner": "uniform-quant", **_LITERT}, {"learner": "weight-sparse"}
_PRUNE = {"learner": "channel-pruned", "keep_flops": 0.35, **_LITERT}
_RUNS: dict[str, tuple[str, Record]] = {
    "distilbert-8": ("8 bits", _QUANTIZE),
    "peer-distilbert-stock": ("The stock converter, dynamic range", {}),
    "peer-distilbert-keras_int8": ("Keras's `quantize`, in memory", {}),
    "distilbert-flops": ("`--keep_flops 0.35`", _PRUNE),
    "distilbert-magnitude": (
        "The same, uniformly by magnitude",
        _PRUNE | {"search": "uniform", "channel_criterion": "l1"},
    ),
    "distilbert-auto": (
        "`auto --max_bytes 20MB`",
        {"learner": "auto", "max_bytes": "20MB", **_LITERT},
    ),
    "gpt2-8": ("8 bits", _QUANTIZE),
    "gpt2-4": ("4 bits in groups of 64", _QUANTIZE | {"weight_bits": 4, "granularity": "bucket"}),
    "peer-gpt2-keras_gptq": ("Keras's GPTQ, the same groups, in memory", {}),
    "gpt2-sparse": ("50% sparse, as `serving/`", _SPARSE | {"sparsity": 0.5, "exports": "serving"}),
    "minilm-auto": ("`auto --max_bytes 12MB`", {"learner": "auto", "max_bytes": "12MB", **_LITERT}),
    "resnet18-4": ("4 bits", _QUANTIZE | {"weight_bits": 4}),
    "peer-resnet18-edge_quantizer": ("ai-edge-quantizer, 4 bits", {}),
    "resnet18-sparse": ("75% sparse", _SPARSE | {"sparsity": 0.75, **_LITERT}),
}
_TITLES = {
    "distilbert": "DistilBERT, SST-2 accuracy",
    "gpt2": "GPT-2, WikiText-2 perplexity",
    "minilm": "MiniLM-L6, STS-B Spearman",
    "resnet18": "ResNet-18, top-1 on photos",
}


def table(bench: Bench) -> str:
    if bench.data is None:
        return "Give --data for this suite."
    rows, seen, runs = [], set(), {}
    for name, (_, flags) in _RUNS.items():
        *_, case, peer = name.split("-")
        given = ("hub_cases", flags, case) if flags else ("hub_peers", flags, peer)
        if run := bench.module(name, *given, bench.data):
            runs[name] = run
    times = _times(bench, runs)
    for name, run in runs.items():
        case, (file,) = name.split("-")[-2], run["files"].values()
        scale = 1 if case == "gpt2" else 100
        if case not in seen and "before" in run:
            seen.add(case)
            before = scale * run.get("spearman_before", run["before"]["metric"])
            figures = (f"{before:.2f}", f"{file['bytes_before'] / 1e6:.1f}", "1.00")
            rows.append([f"**{_TITLES[case]}**", *figures, times.get(case, ""), "", ""])
        after, size = scale * run.get("spearman", file["metric"]), file["bytes"] / 1e6
        share = f"{file['latency_ms'] / file['latency_ms_before']:.2f}" if "before" in run else ""
        memory = f"{run['run_gb']:.1f}" if "run_gb" in run else ""
        figures = (f"{after:.2f}", f"{size:.1f}", share)
        cost = (f"{run['run_seconds'] / 60:.1f}", memory)
        rows.append([_RUNS[name][0], *figures, times.get(name, ""), *cost])
    header = ["Run", "Metric", "MB", "Time", f"ms at {_TOKENS} tokens", "Minutes", "Peak GB"]
    header, *rows = (row if times else [*row[:4], *row[5:]] for row in (header, *rows))
    return markdown(header, rows)


def _times(bench: Bench, runs: dict[str, Record]) -> dict[str, str]:
    """Time DistilBERT's files in alternation, the stock converter's float one among them."""
    stock = bench.results / "peer-distilbert-stock"
    files = {"distilbert": stock / "float.tflite", stock.name: stock / "model.tflite"}
    files |= {n: bench.results / n / "run/model.tflite" for n in runs if n.startswith("distilbert")}
    if stock.name not in runs:
        return {}
    timed = bench.measure("hub-times", lambda out: ["-m", "benchmarks.hub", out, *files.values()])
    return (
        {n: f"{ms:.1f}" for n, ms in zip(files, timed["milliseconds"], strict=True)}
        if timed
        else {}
    )


def main(out: Path, paths: list[str]) -> None:
    from ai_edge_litert.interpreter import Interpreter

    from kerf.targets.timing import time_alternately

    interpreters = [Interpreter(path, num_threads=1) for path in paths]
    for interpreter in interpreters:
        ports = interpreter.get_input_details()
        for port in ports:
            interpreter.resize_tensor_input(port["index"], (1, _TOKENS))
        interpreter.allocate_tensors()
        for port in ports:
            tokens = np.arange(_TOKENS) + 2000 if "token" in port["name"] else np.ones(_TOKENS)
            interpreter.set_tensor(port["index"], tokens[None].astype(port["dtype"]))
    times = time_alternately([interpreter.invoke for interpreter in interpreters], seconds=15)
    (out / "report.json").write_text(json.dumps({"milliseconds": times}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
