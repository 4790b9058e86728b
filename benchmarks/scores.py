"""This suite tests whether a roll-out's score ranks plans as their accuracy after fine-tuning does.

Usage: python -m benchmarks.scores FLAGS_AS_JSON near|anywhere PLANS STEPS OUT_FOLDER
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.harness import Bench, markdown
from benchmarks.lab import Lab, Ledger
from benchmarks.subjects import RESNET8_SETTINGS, resnet8
from kerf.core.space import Choice
from kerf.rl_agents.baselines import by_threshold, same_share
from kerf.rl_agents.rl_helper import RLHelper
from kerf.utils.arrays import generator

if TYPE_CHECKING:
    from kerf.learners.base import Planner

_STUDIES = [*((name, "near") for name in RESNET8_SETTINGS), ("bits", "anywhere")]
"""Bit plans near the cheap ones all end within the noise of fine-tuning, hence the last."""


def table(bench: Bench) -> str:
    from scipy.stats import spearmanr

    rows, sizes = [], (4, 20) if bench.quick else (15, 300)
    for name, draw in _STUDIES:
        title, flags = RESNET8_SETTINGS[name]
        given = resnet8(bench) | flags
        record = bench.module(f"scores-{name}-{draw}", "scores", given, draw, *sizes)
        if record is None:
            rows.append([title, draw, "not run", "", ""])
            continue
        scores, tuned = -np.array(record["scores"]), record["tuned"]
        ranks = (f"{spearmanr(scores, record[key])[0]:.2f}" for key in ("tuned", "one_shot"))
        rows.append([title, draw, f"{min(tuned):.1f} to {max(tuned):.1f}", *ranks])
    header = ["Setting", "Plans", "Accuracy after", "Correlation", "With no fine-tuning"]
    return markdown(header, rows)


def varied_plans(learner: "Planner", draw: str, count: int) -> list[Choice]:
    """Return the cheap plans, and random ones: anywhere, or ever further from the last cheap one.

    None depends on the score.
    """
    helper = RLHelper(learner.space)
    plans = [same_share(helper), *(by_threshold(helper, t) for t in learner.rankings().values())]
    centre, plans, rng = (
        helper.actions(plans[-1]),
        list(dict.fromkeys(plans)),
        generator(0, "plans"),
    )
    while len(plans) < count:
        spread = 0.05 + 0.2 * len(plans) / count
        plan = helper.plan(
            rng.normal(centre, spread) if draw == "near" else rng.random(len(centre))
        )
        if learner.final_levels(plan) not in map(learner.final_levels, plans):
            plans.append(plan)
    return plans


def main(flags: dict[str, object], draw: str, count: int, steps: int, out: Path) -> None:
    lab, ledger = Lab(flags), Ledger(out)
    learner = lab.learner

    def accuracies(choice: Choice) -> list[float]:
        compressed = learner.apply(learner.final_levels(choice))
        before = lab.exported_accuracy(compressed)
        lab.fine_tune(compressed, steps)
        return [before, lab.exported_accuracy(compressed)]

    plans = varied_plans(learner, draw, count)
    pairs = [ledger.remember(json.dumps(plan), partial(accuracies, plan)) for plan in plans]
    one_shot, tuned = zip(*pairs, strict=True)
    scores = [learner.divergence(plan).full for plan in plans]
    ledger.finish({"scores": scores, "one_shot": one_shot, "tuned": tuned})


if __name__ == "__main__":
    given, how, plan_count, step_count, folder = sys.argv[1:]
    main(json.loads(given), how, int(plan_count), int(step_count), Path(folder))
