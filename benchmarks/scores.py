"""Whether a roll-out's score ranks plans as their accuracy after fine-tuning does.

Usage: python -m benchmarks.scores FLAGS_AS_JSON PLANS STEPS OUT_FOLDER, for one learner.
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.harness import Bench, markdown
from benchmarks.lab import Ledger, exported_accuracy, fine_tune, learner_for
from benchmarks.subjects import RESNET8_SETTINGS, resnet8
from kerf.core.space import Choice
from kerf.rl_agents.baselines import by_threshold, same_share
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import generator

if TYPE_CHECKING:
    from kerf.learners.base import SearchingLearner


def table(bench: Bench) -> str:
    from scipy.stats import spearmanr

    rows, sizes = [], (4, 20) if bench.quick else (15, 300)
    for name, (title, flags) in RESNET8_SETTINGS.items():
        record = bench.module(f"scores-{name}", "scores", resnet8(bench) | flags, *sizes)
        if record is None:
            rows.append([title, "not run", "", ""])
            continue
        scores, tuned = -np.array(record["scores"]), record["tuned"]
        ranks = (f"{spearmanr(scores, record[key])[0]:.2f}" for key in ("tuned", "one_shot"))
        rows.append([title, f"{min(tuned):.1f} to {max(tuned):.1f}", *ranks])
    return markdown(["Setting", "Accuracy after", "Correlation", "With no fine-tuning"], rows)


def varied_plans(learner: "SearchingLearner", count: int) -> list[Choice]:
    """The cheap plans, and random ones ever further from the last. None depends on the score."""
    helper = RLHelper(learner.space)
    plans = [same_share(helper), *(by_threshold(helper, t) for t in learner.rankings().values())]
    centre, plans, rng = (
        helper.actions(plans[-1]),
        list(dict.fromkeys(plans)),
        generator(0, "plans"),
    )
    while len(plans) < count:
        spread = 0.05 + 0.2 * len(plans) / count
        plan = helper.plan(rng.normal(centre, spread))
        if learner.levels(plan) not in map(learner.levels, plans):
            plans.append(plan)
    return plans


def main(flags: dict[str, object], count: int, steps: int, out: Path) -> None:
    learner, ledger = learner_for(flags), Ledger(out)

    def accuracies(choice: Choice) -> list[float]:
        compressed = learner.apply(learner.levels(choice))
        before = exported_accuracy(learner, compressed)
        fine_tune(learner, compressed, steps)
        return [before, exported_accuracy(learner, compressed)]

    plans = varied_plans(learner, count)
    pairs = [ledger.remember(json.dumps(plan), partial(accuracies, plan)) for plan in plans]
    one_shot, tuned = zip(*pairs, strict=True)
    scores = [learner.divergence(plan).whole for plan in plans]
    ledger.finish({"scores": scores, "one_shot": one_shot, "tuned": tuned})


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
