"""`weight-sparse` beside tfmot."""

from statistics import mean

from benchmarks.harness import Bench, Record, accuracy, cost, markdown, spread
from benchmarks.subjects import RESNET8

STEPS = 1400
TFMOT_RATES = (0.003, 0.01)
_TARGETS = {0.75: 86.3, 0.9: 79.0}
_RUNGS = (0, 100, 200, 400, 800)
_RACE_ROLLOUTS = 20


def shares(bench: Bench) -> list[float]:
    return list(_TARGETS)[: 1 if bench.quick else None]


def _steps(bench: Bench) -> int:
    return 100 if bench.quick else STEPS


def tfmot(bench: Bench, sparsity: float) -> tuple[float, list[Record]]:
    """Return tfmot's runs at the learning rate that validates best on the first seed."""

    def run(rate: float, seed: int) -> Record | None:
        arguments = [bench.models / RESNET8, bench.cifar10, sparsity, _steps(bench), rate, seed]
        return bench.measure(
            f"tfmot-{sparsity}-rate{rate}-seed{seed}",
            lambda out: ["-m", "benchmarks.tfmot_pruning", *arguments, out],
        )

    scores = {rate: (run(rate, bench.seeds[0]) or {}).get("validation", 0) for rate in TFMOT_RATES}
    best = max(scores, key=scores.__getitem__)
    return best, [record for seed in bench.seeds if (record := run(best, seed))]


def tuned(bench: Bench, sparsity: float) -> list[Record]:
    flags = {"sparsity": sparsity, "finetune_steps": _steps(bench)}
    return bench.over_seeds(f"sparse-ResNet-8-{sparsity}", RESNET8, **flags)


def table(bench: Bench) -> str:
    def row(setting: str, target: float, ours: list[Record], *peer: str) -> list[str]:
        size = f"{max(r['files']['litert']['bytes'] for r in ours):,}" if ours else ""
        return [setting, str(target), spread([*map(accuracy, ours)]), *cost(ours), size, *peer]

    rows = []
    for sparsity in shares(bench):
        rate, runs = tfmot(bench, sparsity)
        peer = f"{spread([100 * r['test'] for r in runs])} at rate {rate}", cost(runs)[0]
        setting = f"ResNet-8, {sparsity:.0%}, {_steps(bench):,}"
        rows.append(row(setting, _TARGETS[sparsity], tuned(bench, sparsity), *peer))
    if not bench.quick:
        flags = {"sparsity": 0.75, "finetune_steps": 0}
        ours = bench.over_seeds("sparse-ResNet-20-0.75", "resnet20_cifar10.keras", **flags)
        rows.append(row("ResNet-20, 75%, 0", 88.0, ours, "no such mode", ""))
    header = ["Model, sparsity, steps", "Target", "Kerf", "Seconds", "Peak GB", "`.tflite` bytes"]
    return markdown([*header, "tfmot", "Seconds"], rows)


def keras_accuracy(record: Record) -> float:
    return accuracy(record, "keras")


def race(bench: Bench, sparsity: float) -> dict[int, list[Record]]:
    """Return Kerf's runs by their steps, which double until it has tfmot's accuracy.

    Each side writes a Keras file and measures it.
    """
    rungs, peer = {}, tfmot(bench, sparsity)[1]
    for steps in _RUNGS if peer else ():
        flags = {"sparsity": sparsity, "finetune_steps": steps, "exports": "keras"}
        name = f"race-{sparsity}-{steps}"
        rungs[steps] = runs = bench.over_seeds(name, RESNET8, rollouts=_RACE_ROLLOUTS, **flags)
        if not runs or mean(map(keras_accuracy, runs)) >= 100 * mean(run["test"] for run in peer):
            break
    return rungs


def race_table(bench: Bench) -> str:
    rows = []
    for sparsity in shares(bench):
        steps, ours = max(race(bench, sparsity).items(), default=(0, []))
        if not ours:
            rows.append([f"{sparsity:.0%}", "not run", "", "", "", ""])
            continue
        peer = tfmot(bench, sparsity)[1]
        seconds = [mean(run["wall_seconds"] for run in runs) for runs in (ours, peer)]
        cells = [f"{each:.0f}" for each in seconds] + [f"{seconds[0] / seconds[1]:.2f}"]
        rows.append([f"{sparsity:.0%}", str(steps), spread([*map(keras_accuracy, ours)]), *cells])
    return markdown(["Sparsity", "Kerf's steps", "Accuracy", "Seconds", "tfmot's", "Share"], rows)


def schedules(bench: Bench) -> str:
    """Compare both values of --sparsity_schedule, on the plan of the first seed."""
    rows = []
    for sparsity in (0.75, 0.9):
        name = f"sparse-ResNet-8-{sparsity}-seed0"
        gradual = bench.kerf(name, RESNET8, seed=0, sparsity=sparsity, finetune_steps=STEPS)
        if gradual is None:
            continue
        plan = bench.results / f"one-shot-{sparsity}-plan.json"
        text = (bench.results / name / "plan.json").read_text("utf-8")
        plan.write_text(text.replace('schedule": "auto"', 'schedule": "one-shot"'), "utf-8")
        flags = {"plan": plan, "finetune_steps": STEPS, "exports": "litert"}
        at_once = bench.kerf(f"one-shot-{sparsity}", RESNET8, **flags)
        cells = [spread([accuracy(run)] if run else []) for run in (gradual, at_once)]
        rows.append([f"ResNet-8, {sparsity:.0%}, {STEPS:,}", *cells])
    return markdown(["Model, sparsity, steps", "`polynomial`", "`one-shot`"], rows)
