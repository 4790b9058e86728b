"""This suite runs every search in six settings, with no fine-tuning.

Usage: python -m benchmarks.searches FLAGS_AS_JSON OUT_FOLDER, for one setting and seed.
"""

import json
import statistics
import sys
import time
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from benchmarks import subjects
from benchmarks.harness import Bench, Record, markdown, spread
from benchmarks.lab import Lab, Ledger

NAMES = ("uniform", "global", "sensitivity", "random", "tpe", "ddpg")
SETTINGS = {
    **{name: (*setting, subjects.resnet8) for name, setting in subjects.RESNET8_SETTINGS.items()},
    "words": (
        "Word model, 15% of the FLOPs",
        {"learner": "channel-pruned", "keep_flops": 0.15},
        subjects.words,
    ),
    "mobilenet": (
        "MobileNet, 95% sparse",
        {"learner": "weight-sparse", "sparsity": 0.95},
        subjects.mobilenet,
    ),
    "resnet20": (
        "ResNet-20, half the FLOPs",
        {"learner": "channel-pruned", "keep_flops": 0.5},
        subjects.resnet20,
    ),
}


def records(bench: Bench) -> dict[str, list[Record]]:
    """Return a record for each seed, by the setting's title."""
    found = {}
    for name, (title, flags, subject) in list(SETTINGS.items())[: 1 if bench.quick else None]:
        given = {**(subject(bench) or {}), **flags, "rollouts": 30 if bench.quick else 200}
        runs = (
            bench.module(f"search-{name}-seed{seed}", "searches", given | {"seed": seed})
            for seed in (bench.seeds if "model" in given else ())
        )
        found[title] = [run for run in runs if run]
    return found


def table(bench: Bench) -> str:
    rows, over_uniform, over_cheap, verdicts = [], [], [], []
    for title, runs in records(bench).items():
        values = {name: [run[name]["accuracy"] for run in runs] for name in NAMES}
        rows.append([title, *(spread(values[name], 1) for name in NAMES), "", ""])
        if not runs:
            continue
        means = {name: statistics.mean(each) for name, each in values.items()}
        over_uniform.append(means["ddpg"] - means["uniform"])
        over_cheap.append(means["ddpg"] - max(means["global"], means["sensitivity"]))
        rival = max("random", "tpe", key=means.__getitem__)
        verdicts.append(_verdict(values["ddpg"], values[rival]))
        seconds = (statistics.mean(run[n]["seconds"] for run in runs) for n in ("tpe", "ddpg"))
        rows[-1][-2:] = verdicts[-1], "{:.0f}, {:.0f}".format(*seconds)
    header = ["Setting", *(f"`{name}`" for name in NAMES), "`ddpg` is", "CPU s: `tpe`, `ddpg`"]
    if not verdicts:
        return markdown(header, rows)
    counts = ", ".join(f"{v} in {verdicts.count(v)}" for v in ("ahead", "level", "behind"))
    leads = f"{statistics.mean(over_uniform):+.1f} on average, {min(over_uniform):+.1f} at least"
    targets = [
        ["The better of `random` and `tpe`", "Never behind, and ahead in half", counts],
        ["`uniform`", "+3", leads],
        [
            "The better of `global` and `sensitivity`",
            "+1 on average",
            f"{statistics.mean(over_cheap):+.1f} on average",
        ],
    ]
    against = markdown(["`ddpg` against", "Target", "Reached"], targets)
    return f"{markdown(header, rows)}\n\n{against}"


def _verdict(ours: list[float], theirs: list[float]) -> str:
    """A lead counts if it exceeds the larger of the two standard deviations."""
    lead = statistics.mean(ours) - statistics.mean(theirs)
    noise = max(map(statistics.stdev, (ours, theirs))) if len(ours) > 1 else abs(lead)
    return "ahead" if lead > noise else "behind" if lead < -noise else "level"


def main(flags: dict[str, Any], out: Path) -> None:
    lab, ledger = Lab(flags), Ledger(out)
    from kerf.rl_agents.searches import SEARCHES

    learner = lab.learner

    def run(name: str) -> Record:
        learner.divergence((0,) * len(learner.units))  # No search pays for the calibration.
        problem, start = lab.problem(), time.process_time()
        SEARCHES[name](problem)
        seconds, trials = time.process_time() - start, problem.trials.values()
        levels = learner.final_levels(problem.best.choice)
        return {
            "seconds": seconds,
            "spent": list(accumulate(trial.cost for trial in trials)),
            "best": list(accumulate((trial.divergence for trial in trials), min)),
            "accuracy": ledger.remember(
                json.dumps(levels), lambda: lab.exported_accuracy(learner.apply(levels))
            ),
        }

    ledger.finish({name: ledger.remember(name, partial(run, name)) for name in NAMES})


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
