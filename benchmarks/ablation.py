"""This suite runs the agent with each of its additions turned off.

Usage: python -m benchmarks.ablation FLAGS_AS_JSON OUT_FOLDER, for one setting and seed.
"""

import json
import math
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import subjects
from benchmarks.harness import Bench, Record, markdown, spread
from benchmarks.lab import Lab, Ledger

_SHORT = 20
_VARIANTS: dict[str, tuple[Record, Record]] = {
    "The default": ({}, {}),
    "No pre-training": ({"pretrain": False}, {}),
    "No screening by the critic": ({"candidates": 1}, {}),
    "No dropping": ({"tolerance": math.inf}, {}),
    "No stop on stalling": ({}, {"ddpg_patience": 10**6}),
    f"{_SHORT} roll-outs": ({}, {"rollouts": _SHORT}),
}
"""Each variant changes the tactics, the settings or both."""
_SAVED = f"{_SHORT} roll-outs, from an agent for 1.5 times the budget"


def table(bench: Bench) -> str:
    header, rows = ["Agent"], [[name] for name in (*_VARIANTS, _SAVED)]
    for name, title, subject, sparsity in (
        ("words", "Word model, 95% sparse", subjects.words, 0.95),
        ("sparse", "ResNet-8, 90% sparse", subjects.resnet8, 0.9),
    ):
        flags = {**(subject(bench) or {}), "sparsity": sparsity}
        found = (
            bench.module(f"ablation-{name}-seed{seed}", "ablation", flags | {"seed": seed})
            for seed in (bench.seeds if "model" in flags else ())
        )
        runs, header = [run for run in found if run], [*header, title, "CPU s"]
        for row in rows:
            seconds = (
                f"{statistics.mean(run[row[0]]['seconds'] for run in runs):.0f}" if runs else ""
            )
            row += [spread([run[row[0]]["divergence"] for run in runs]), seconds]
    return markdown(header, rows)


def main(flags: dict[str, Any], out: Path) -> None:
    lab, ledger = Lab(flags), Ledger(out)
    from kerf.evaluation.divergence import Comparison
    from kerf.rl_agents.ddpg.search import Tactics, ddpg
    from kerf.rl_agents.experience import Experience

    learner, subject = lab.learner, lab.subject
    others = subject.data.validation.draw(
        len(subject.score_samples) + 1024, subject.options.seed, "score"
    )
    unseen = Comparison(
        subject, learner.scorer.net, others.select(slice(len(subject.score_samples), None))
    )

    def run(tactics: Record, changes: Record, experience: Experience | None = None) -> Record:
        problem, start = lab.problem(**changes), time.process_time()
        problem.experience = experience or problem.experience
        ddpg(problem, Tactics(**tactics))
        seconds = time.process_time() - start
        learner.load(problem.best.choice)
        return {"divergence": unseen(), "seconds": seconds}

    def from_saved() -> Record:
        budget, earlier = learner.space.budget, Experience()
        learner.aim_at(1.5 * budget)
        run({}, {}, earlier)
        learner.aim_at(budget)
        return run({}, {"rollouts": _SHORT}, Experience(earlier.actor, earlier.critic))

    found = {name: ledger.remember(name, partial(run, *each)) for name, each in _VARIANTS.items()}
    ledger.finish(found | {_SAVED: ledger.remember(_SAVED, from_saved)})


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
