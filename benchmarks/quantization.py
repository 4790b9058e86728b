"""This suite sets the quantizers beside the stock converter, ai-edge-quantizer and tfmot."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, Record, accuracy, cost, markdown, spread
from benchmarks.sparsity import STEPS
from benchmarks.subjects import RESNET8, mobilenet

_MIXED = {"learner": "mixed-quant", "average_bits": 3}
_CODEBOOK = {"learner": "non-uniform-quant", "weight_bits": 3}
_SETTINGS = (
    ("8 bits", "w8", "litert", {"learner": "uniform-quant"}, ("87.0", "")),
    ("4 bits", "w4", "litert", {"learner": "uniform-quant", "weight_bits": 4}, ("85.5", "86.7")),
    ("3 bits", "w3", "packed", {"learner": "uniform-quant", "weight_bits": 3}, ("82.5", "86.0")),
    ("`mixed-quant`, 3 bits", "mixed3", "packed", _MIXED, ("3 bits + 1", "3 bits")),
    ("Codebook, 3 bits", "book3", "packed", _CODEBOOK, ("", "")),
)
_FILENAMES = {"litert": "`.tflite`", "packed": "`.kerf`"}
_HEADER = ["Setting", "Steps", "Target", "Accuracy", "File", "Bytes", "Seconds"]


def _cells(runs: Sequence[Record], file: str) -> list[str]:
    size = f"{max(run['files'][file]['bytes'] for run in runs):,}" if runs else ""
    return [spread([accuracy(run, file) for run in runs]), _FILENAMES[file], size, cost(runs)[0]]


def _fine_tuned(bench: Bench, name: str, file: str) -> list[Record]:
    """The search ignores the steps, so the one-shot run's plan is the one that it would find."""
    runs = []
    for seed in bench.seeds:
        plan = bench.results / f"quant-{name}-0-seed{seed}" / "plan.json"
        if plan.is_file():
            flags = {"plan": plan, "seed": seed, "finetune_steps": STEPS, "exports": file}
            runs.append(bench.kerf(f"quant-{name}-{STEPS}-seed{seed}", RESNET8, **flags))
    return [run for run in runs if run]


def table(bench: Bench) -> str:
    rows = []
    for title, name, file, flags, (one_shot, tuned) in _SETTINGS:
        runs = bench.over_seeds(f"quant-{name}-0", RESNET8, finetune_steps=0, exports=file, **flags)
        rows.append([title, "0", one_shot, *_cells(runs, file)])
        if tuned:
            rows.append([title, f"{STEPS:,}", tuned, *_cells(_fine_tuned(bench, name, file), file)])
    return f"{markdown(_HEADER, rows)}\n\n{_speeds(bench)}"


def _speeds(bench: Bench) -> str:
    names = {"8 bits": "w8", "4 bits": "w4"}
    files = [bench.results / f"quant-{name}-0-seed0" / "model.tflite" for name in names.values()]
    files.append(bench.models / "resnet8_cifar10_int8.tflite")
    if not all(file.is_file() for file in files):
        return ""
    record = bench.measure(
        "quant-speed", lambda out: ["-m", "benchmarks.litert_files", out, *files]
    )
    times = record["milliseconds"] if record else []
    titles = [*names, "MLPerf Tiny's int8 file"]
    rows = [[t, f"{ms:.3f}", f"{ms / times[-1]:.2f}"] for t, ms in zip(titles, times, strict=False)]
    return markdown(["`.tflite`", "Milliseconds", "Against the reference"], rows)


def _peer_command(bench: Bench, arguments: Sequence[object], out: Path) -> list[object]:
    module, *rest = arguments
    return ["-m", f"benchmarks.{module}", bench.models / RESNET8, bench.cifar10, *rest, out]


def peers(bench: Bench) -> str:
    """Where a peer has a choice, it gets the one that validates best on the first seed."""
    rows = []
    for title, steps, module, method, bits, choices in (
        ("Stock converter", 0, "converters", "stock", 8, ("default",)),
        ("ai-edge-quantizer", 0, "converters", "aeq", 8, ("best",)),
        ("ai-edge-quantizer", 0, "converters", "aeq", 4, ("best",)),
        ("tfmot, quantization-aware", STEPS, "tfmot_quantizing", "aware", 4, (0.001, 0.003)),
        ("tfmot, clustering", 0, "tfmot_quantizing", "cluster", 3, (0,)),
        ("tfmot, clustering", STEPS, "tfmot_quantizing", "cluster", 3, (0.001, 0.003)),
    ):

        def run(
            choice: object, seed: int, start: Sequence[object] = (module, method, bits, steps)
        ) -> Record | None:
            name = "-".join(map(str, ["peer", *start[1:], choice, f"seed{seed}"]))
            return bench.measure(name, partial(_peer_command, bench, [*start, choice, seed]))

        scores = {c: (run(c, bench.seeds[0]) or {}).get("validation", 0) for c in choices}
        best = max(scores, key=scores.__getitem__)
        runs = [record for seed in bench.seeds if (record := run(best, seed))]
        chosen = ", ".join(sorted({record["settings"] for record in runs}))
        size = f"{max(record['bytes'] for record in runs):,}" if runs else ""
        test = spread([100 * record["test"] for record in runs])
        rows.append([title, str(bits), f"{steps:,}", test, size, chosen])
    return markdown(["Peer", "Bits", "Steps", "Accuracy", "Bytes", "Settings"], rows)


def hard_cases(bench: Bench) -> str:
    resnet = {"learner": "mixed-quant", "average_bits": 2.5, "exports": "packed"}
    runs = bench.over_seeds("hard-resnet20", "resnet20_cifar10.keras", finetune_steps=0, **resnet)
    cases = [("ResNet-20, `mixed-quant`, 2.5 bits", runs, "packed")]
    trained = mobilenet(bench) or {}
    for bits in (8, 4) if trained else ():
        flags = {"learner": "uniform-quant", "weight_bits": bits, "exports": "litert", **trained}
        runs = bench.over_seeds(f"hard-mobilenet-w{bits}", finetune_steps=0, **flags)
        cases.append((f"MobileNet, {bits} bits", runs, "litert"))
    rows = [
        [title, f"{100 * runs[0]['before']['metric']:.2f}" if runs else "", *_cells(runs, file)]
        for title, runs, file in cases
    ]
    return markdown(["Setting", "Float", *_HEADER[3:]], rows)
