"""`auto` at MLPerf Tiny's targets, beside single learners and tfmot's chain; and --sweep's cost."""

from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, Record, accuracy, cost, markdown, spread
from benchmarks.sparsity import STEPS
from benchmarks.subjects import RESNET8

_REFERENCE = "resnet8_cifar10_int8.tflite"
_SIZES: tuple[tuple[str, str, int, dict[str, Record]], ...] = (
    ("litert", "model.tflite", 45_000, {"channel-pruned": {"keep_params": 0.12}}),
    ("packed", "model.kerf", 20_000, {"mixed-quant": {"max_bytes": 20_000}}),
)
"""Each size goes with the single learner that comes nearest at that size."""
_TFMOT_SPARSITIES = (0.5, 0.75)
_AIM = 0.64
"""This share of the reference's time leaves room for the noise of timing."""
_LONG = 12_000
"""These steps are for the hardest budget. That run takes over ten minutes, so it has one seed."""


def _row(title: str, runs: list[Record], file: str) -> list[str]:
    size = f"{max(run['files'][file]['bytes'] for run in runs):,}" if runs else ""
    return [title, spread([accuracy(run, file) for run in runs]), size, cost(runs)[0]]


def _times(bench: Bench, name: str, *files: Path) -> list[float]:
    """Return each file's time over the reference's."""
    given = [*files, bench.models / _REFERENCE]
    record = bench.measure(name, lambda out: ["-m", "benchmarks.litert_files", out, *given])
    return [ms / record["milliseconds"][-1] for ms in record["milliseconds"][:-1]] if record else []


def _faster(bench: Bench) -> list[str]:
    """--keep_latency counts from the float file, so the reference is first timed against that."""
    title = "`auto`, 0.65 of the reference's time"
    if not bench.kerf("auto-float", RESNET8, learner="full-prec", exports="litert"):
        return [title, "not run", "", ""]
    shares = _times(bench, "auto-float-time", bench.results / "auto-float" / "model.tflite")
    flags = {"learner": "auto", "keep_latency": round(_AIM / shares[0], 3), "exports": "litert"}
    run = bench.kerf("auto-latency", RESNET8, integer_io=True, finetune_steps=_LONG, **flags)
    if run is None:
        return [title, "not run", "", ""]
    times = _times(bench, "auto-latency-time", bench.results / "auto-latency" / "model.tflite")
    reached = f"{times[0]:.3f}" if times else "not timed"
    return _row(f"{title}, {_LONG:,} steps: reached {reached}", [run], "litert")


def _tfmot_command(bench: Bench, sparsity: float, seed: int, out: Path) -> list[object]:
    given = [bench.models / RESNET8, bench.cifar10, sparsity, STEPS, seed, out]
    return ["-m", "benchmarks.tfmot_chain", *given]


def table(bench: Bench) -> str:
    rows = []
    for file, name, size, singles in _SIZES:
        for learner, budget in {"auto": {"max_bytes": size}, **singles}.items():
            flags = {"learner": learner, "deploy": file, "exports": file, **budget}
            runs = bench.over_seeds(f"auto-{file}-{learner}", RESNET8, **flags)
            rows.append(_row(f"`{learner}`, `{name}` of {size:,}", runs, file))
    rows.append(_faster(bench))
    for sparsity in _TFMOT_SPARSITIES:
        found = (
            bench.measure(f"chain-{sparsity}-seed{s}", partial(_tfmot_command, bench, sparsity, s))
            for s in bench.seeds
        )
        runs = [run for run in found if run]
        size_text = f"{max(run['bytes'] for run in runs):,}, gzipped" if runs else ""
        test = spread([100 * run["test"] for run in runs])
        rows.append([f"tfmot's chain, {sparsity:.0%} sparse", test, size_text, cost(runs)[0]])
    return markdown(["Run", "Accuracy", "Bytes", "Seconds"], rows)


def sweep_runs(bench: Bench) -> tuple[Record | None, Record | None]:
    """Run one search with no fine-tuning, and the same with --sweep."""
    flags: Record = {"sparsity": 0.75, "finetune_steps": 0, "exports": "litert"}
    flags |= {"rollouts": 16} if bench.quick else {}
    points = 3 if bench.quick else 8
    return (
        bench.kerf("sweep-single", RESNET8, **flags),
        bench.kerf("sweep-points", RESNET8, sweep=True, sweep_points=points, **flags),
    )


def sweep(bench: Bench) -> str:
    single, swept = sweep_runs(bench)
    if not (single and swept):
        return "Not run."
    one, points = single["wall_seconds"], swept["wall_seconds"] - single["wall_seconds"]
    return (
        f"{len(swept['sweep'])} points add {points:.0f} s to a run of {one:.0f} s, which is "
        f"{points / one:.1f} such runs. The target is 3."
    )
