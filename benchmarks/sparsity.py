"""`weight-sparse` beside tfmot."""

from benchmarks.harness import Bench, Record, accuracy, cost, markdown, spread
from benchmarks.subjects import RESNET8

STEPS = 1400
TFMOT_RATES = (0.003, 0.01)


def tfmot(bench: Bench, sparsity: float) -> tuple[float, list[Record]]:
    """tfmot's runs at the learning rate that validates best on the first seed."""

    def run(rate: float, seed: int) -> Record | None:
        arguments = [bench.models / RESNET8, bench.cifar10, sparsity, STEPS, rate, seed]
        return bench.measure(
            f"tfmot-{sparsity}-rate{rate}-seed{seed}",
            lambda out: ["-m", "benchmarks.tfmot_pruning", *arguments, out],
        )

    scores = {rate: (run(rate, bench.seeds[0]) or {}).get("validation", 0) for rate in TFMOT_RATES}
    best = max(scores, key=scores.__getitem__)
    return best, [record for seed in bench.seeds if (record := run(best, seed))]


def table(bench: Bench) -> str:
    rows = []
    for title, model, sparsity, steps, target in (
        ("ResNet-8", RESNET8, 0.75, STEPS, 85.5),
        ("ResNet-8", RESNET8, 0.9, STEPS, 77.0),
        ("ResNet-20", "resnet20_cifar10.keras", 0.75, 0, 88.0),
    ):
        name = f"sparse-{title}-{sparsity}"
        ours = bench.over_seeds(name, model, sparsity=sparsity, finetune_steps=steps)
        peer = ["no such mode", ""]
        if steps:
            rate, runs = tfmot(bench, sparsity)
            peer = [f"{spread([100 * r['test'] for r in runs])} at rate {rate}", cost(runs)[0]]
        size = f"{max(r['files']['litert']['bytes'] for r in ours):,}" if ours else ""
        setting = f"{title}, {sparsity:.0%}, {steps:,}"
        rows.append(
            [setting, str(target), spread([*map(accuracy, ours)]), *cost(ours), size, *peer]
        )
    header = ["Model, sparsity, steps", "Target", "Kerf", "Seconds", "Peak GB", "`.tflite` bytes"]
    return markdown([*header, "tfmot", "Seconds"], rows)


def schedules(bench: Bench) -> str:
    """Both values of --sparsity_schedule, on the plan of the first seed."""
    rows = []
    for sparsity in (0.75, 0.9):
        name = f"sparse-ResNet-8-{sparsity}-seed0"
        gradual = bench.kerf(name, RESNET8, seed=0, sparsity=sparsity, finetune_steps=STEPS)
        if gradual is None:
            continue
        plan = bench.results / f"one-shot-{sparsity}-plan.json"
        text = (bench.results / name / "plan.json").read_text("utf-8")
        plan.write_text(text.replace('"polynomial"', '"one-shot"'), "utf-8")
        flags = {"plan": plan, "finetune_steps": STEPS, "exports": "litert"}
        at_once = bench.kerf(f"one-shot-{sparsity}", RESNET8, **flags)
        cells = [spread([accuracy(run)] if run else []) for run in (gradual, at_once)]
        rows.append([f"ResNet-8, {sparsity:.0%}, {STEPS:,}", *cells])
    return markdown(["Model, sparsity, steps", "`polynomial`", "`one-shot`"], rows)
