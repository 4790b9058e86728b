"""Most benchmarks compress a ResNet for CIFAR-10."""

from collections.abc import Sequence

from benchmarks.harness import Bench, Record, cost

STEPS = 1400


def resnet(depth: int, bench: Bench) -> Record:
    """Return the model and dataset flags."""
    name = f"resnet{depth}_cifar10.{'h5' if depth == 8 else 'keras'}"
    return {"model": bench.given("models") / name, "dataset": bench.given("cifar10")}


def peer_figures(
    bench: Bench, module: str, given: Sequence[object], rates: Sequence[float] = ()
) -> Record:
    """Run a peer on ResNet-8, at the learning rate that validates best on the first seed."""

    def run(*last: object) -> Record:
        name = "-".join(map(str, [module, *given, *last]))
        return bench.module(name, module, *resnet(8, bench).values(), *given, *last)

    best = [max(rates, key=lambda rate: run(rate, 0)["validation"])] if rates else []
    runs = [run(*best, seed) for seed in bench.seeds]
    settings = ", ".join(sorted({run["settings"] for run in runs}))
    figures = {"accuracy": [100 * run["test"] for run in runs], "settings": settings}
    return figures | {"bytes": [run["bytes"] for run in runs]} | cost(runs)
