"""Each episode is a plan from random sensitivities, refitted in full to see what it truly loses.

Usage: python -m benchmarks.agent.episodes CIFAR10.npz OUT_FOLDER [MODEL...]. It resumes.
"""

import json
import sys
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks.harness import Record
from benchmarks.lab import Lab
from kerf.cli import configure_process
from kerf.utils.arrays import generator
from kerf.utils.files import atomic

_SETTINGS: dict[str, Record] = {
    "sparse": {"learner": "weight-sparse", "sparsity": 0.85},
    "channels": {"learner": "channel-pruned", "keep_flops": 0.4, "channel_multiple": 2},
    "bits": {"learner": "mixed-quant", "average_bits": 2.6, "activation_bits": 32},
    "joint": {"learner": "auto", "deploy": "packed", "activation_bits": 32, "channel_multiple": 2},
}
_COMMON = {"finetune_steps": 0, "calibration_samples": 512, "quiet": True}
_JOINT_SHARE = 0.15
"""The joint plans have this share of the 8-bit file."""
_PLANS = 14


def episodes(flags: Record) -> Record:
    lab = Lab(flags)
    from kerf.rl_agents import baselines
    from kerf.rl_agents.survey import surveyed

    planner, rng = lab.planner, generator(0, "episodes")
    if "max_bytes" in flags:
        planner.aim_at(_JOINT_SHARE)
    problem = lab.problem()
    baselines.uniform(problem)
    baselines.global_ranking(problem)
    survey = surveyed(problem)
    facts = survey.facts
    for _ in range(10 * _PLANS):
        level_names = {
            level_name: rng.normal(0, 0.15) for level_name in sorted(set(facts.level_names))
        }
        trend = rng.normal(0, 0.4) * (np.array(facts.depths) - 0.5) + [
            *map(level_names.get, facts.level_names)
        ]
        actions = np.clip(0.5 + trend + rng.normal(0, 0.15, len(trend)), 0, 1)
        if len(problem.trials) < _PLANS:
            problem.score("episode", survey.plan(actions))
    plans = [
        {
            "source": trial.source,
            "damages": survey.damages(choice).tolist(),
            "score": trial.divergence,
            "refitted": lab.refitted_divergence(planner.space.levels(choice)),
        }
        for choice, trial in problem.trials.items()
    ]
    return {"facts": asdict(facts), "plans": plans}


def main(cifar10: Path, out: Path, names: list[str]) -> None:
    configure_process(verbose=False)
    from benchmarks.agent.models import MODELS, train

    for name in names or MODELS:
        (folder := out / name).mkdir(parents=True, exist_ok=True)
        if not (folder / "model.keras").is_file():
            train(name, cifar10, folder)
        given = {"model": folder / "model.keras", "dataset": folder / "data.npz", **_COMMON}
        for setting, flags in _SETTINGS.items():
            if not (path := folder / f"{setting}.json").is_file():
                start, budget = (
                    time.perf_counter(),
                    {"max_bytes": 10**6} if setting == "joint" else {},
                )
                found = episodes(given | flags | budget)
                with atomic(path) as draft:
                    draft.write_text(json.dumps(found), "utf-8")
                print(f"{name}, {setting}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
