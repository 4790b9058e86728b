"""`channel-pruned`: accuracy and speed at half the FLOPs, and the architectures that it takes."""

from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, Record, accuracy, cost, latency_share, markdown, spread
from benchmarks.zoo import APPLICATIONS, OTHERS

_COMMON = {"learner": "channel-pruned", "exports": "litert"}
_L1 = {"channel_criterion": "l1", "search": "uniform", "keep_flops": 0.5, "channel_multiple": 1}


def _flops_share(record: Record) -> float:
    return record["after"]["flops"] / record["before"]["flops"]


def _fine_tuned(bench: Bench, name: str, model: str, seed: int, steps: int) -> Record | None:
    """The search ignores the steps, so the one-shot run's plan is the one that it would find."""
    plan = bench.results / f"{name}-0-seed{seed}" / "plan.json"
    if not plan.is_file():
        return None
    flags = {"plan": plan, "seed": seed, "finetune_steps": steps, **_COMMON}
    return bench.kerf(f"{name}-{steps}-seed{seed}", model, **flags)


def _row(title: str, target: str, ours: list[Record], peer: list[Record]) -> list[str]:
    return [
        title,
        target,
        spread([*map(accuracy, ours)]),
        spread([*map(_flops_share, ours)], 3),
        spread([*map(latency_share, ours)]),
        cost(ours)[0],
        spread([*map(accuracy, peer)]) if "latency" not in title else "",
    ]


def table(bench: Bench) -> str:
    rows = []
    for depth, steps, seeds, targets in (
        (20, 1400, bench.seeds, ("82", "90.0")),
        (56, 1400, bench.seeds[:1], ("89.5", "92.5")),
    ):
        model, name = f"resnet{depth}_cifar10.keras", f"channels-resnet{depth}"
        ours = bench.over_seeds(f"{name}-0", model, keep_flops=0.5, finetune_steps=0, **_COMMON)
        peer = bench.over_seeds(f"l1-resnet{depth}-0", model, finetune_steps=0, **_L1, **_COMMON)
        rows.append(_row(f"ResNet-{depth}, none", targets[0], ours, peer))
        ours = [run for seed in seeds if (run := _fine_tuned(bench, name, model, seed, steps))]
        flags = {"finetune_steps": steps, **_L1, **_COMMON}
        runs = [
            bench.kerf(f"l1-resnet{depth}-{steps}-seed{s}", model, seed=s, **flags) for s in seeds
        ]
        rows.append(_row(f"ResNet-{depth}, {steps:,}", targets[1], ours, [r for r in runs if r]))
    model = "resnet20_cifar10.keras"
    timed = bench.over_seeds(
        "latency-resnet20", model, keep_latency=0.5, finetune_steps=0, **_COMMON
    )
    rows.append(_row("ResNet-20, none, `--keep_latency 0.5`", "time 0.55", timed, []))
    header = ["Model, steps", "Target", "Kerf", "FLOPs left", "LiteRT time left", "Seconds"]
    return markdown([*header, "Uniform L1"], rows)


def _zoo_command(name: str, out: Path) -> list[object]:
    return ["-m", "benchmarks.zoo", name, out]


def coverage(bench: Bench) -> str:
    rows = []
    for name in (*APPLICATIONS, *OTHERS):
        title = f"{name}, {APPLICATIONS[name]} px" if name in APPLICATIONS else name
        record = bench.measure(f"coverage-{name}", partial(_zoo_command, name))
        if record is None:
            failed = (bench.results / f"coverage-{name}.log").is_file()
            rows.append([title, "failed" if failed else "not run", "", "", ""])
            continue
        groups = str(len(record["stages"][0]["units"]))
        rows.append([title, groups, f"{_flops_share(record):.3f}", *cost([record])])
    return markdown(["Model", "Groups", "FLOPs left", "Seconds", "Peak GB"], rows)
