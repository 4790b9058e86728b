"""The actor learns the sensitivities under which damages add up to what a refitted plan loses.

Usage: python -m benchmarks.agent.fit EPISODES_FOLDER, which rewrites the shipped actor.
"""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from benchmarks.harness import ROOT
from kerf.rl_agents.ddpg import trained
from kerf.rl_agents.ddpg.networks import Adam, initial_weights, perceptron
from kerf.rl_agents.rl_helper import Facts
from kerf.rl_agents.survey import REACH
from kerf.utils.arrays import generator

_HIDDEN = 16
_STEPS, _RATE = 600, 0.01
_DECAY = 0.01
"""A few hundred plans would be learned by heart under a weaker penalty."""
_NEAR = 0.7
"""Only plans within this logarithm of the best score count, since no search picks another."""


class Episodes(NamedTuple):
    """These are one model's at one budget. Scores and divergences are logarithms."""

    model: str
    states: Any
    damages: Any
    scores: Any
    refitted: Any


def read(path: Path) -> Episodes:
    stored = json.loads(path.read_text("utf-8"))
    least = min(plan["score"] for plan in stored["plans"])
    plans = [plan for plan in stored["plans"] if plan["score"] < least * np.exp(_NEAR)]
    damages, scores, refitted = (
        np.array([plan[key] for plan in plans], np.float32) + 1e-9
        for key in ("damages", "score", "refitted")
    )
    states = Facts(**stored["facts"]).states()
    return Episodes(path.parent.name, states, damages, np.log(scores), np.log(refitted))


def foretold(actor: list[Any], each: Episodes) -> Any:
    actions = tf.sigmoid(perceptron(actor, each.states, normalise=False))
    summed = tf.matmul(each.damages, tf.exp(REACH * (2 * actions - 1)))[:, 0]
    return (each.scores + tf.math.log(summed)) / 2


def _error(guesses: Any, each: Episodes) -> Any:
    """Only the order within one budget matters, so a shift of all plans costs nothing."""
    misses = guesses - each.refitted
    return tf.reduce_mean(tf.sqrt(tf.square(misses - tf.reduce_mean(misses)) + 1e-3))


def fit(problems: list[Episodes]) -> list[Any]:
    actor = initial_weights([problems[0].states.shape[1], _HIDDEN, 1], generator(0, "actor"))
    slope = tf.Variable(1.0)
    optimizer = Adam([*actor, slope], _RATE)

    @tf.function(autograph=False)
    def step() -> None:
        with tf.GradientTape() as tape:
            errors = [_error(slope * foretold(actor, each), each) for each in problems]
            loss = tf.reduce_mean(errors) + _DECAY * tf.add_n([*map(tf.nn.l2_loss, actor)])
        optimizer.apply(tape.gradient(loss, optimizer.weights))

    for _ in range(_STEPS):
        step()
    return [weights.numpy() for weights in actor]


def main(folder: Path) -> None:
    problems = [read(path) for path in sorted(folder.glob("*/*.json"))]
    regrets = []
    for model in sorted({each.model for each in problems}):
        actor = fit([each for each in problems if each.model != model])
        for each in (each for each in problems if each.model == model):
            picks = [np.argmin(each.scores), np.argmin(foretold(actor, each))]
            regrets.append(each.refitted[picks] - each.refitted.min())
    plain, ours = np.expm1(np.mean(regrets, axis=0))
    print(
        f"On unseen nets, its pick is {ours:.1%} over the best plan, and the score's {plain:.1%}."
    )
    actor = fit(problems)
    document = {"format": "kerf-trained-actor", "version": 1}
    document["actor"] = [weights.astype(float).round(4).tolist() for weights in actor]
    text = json.dumps(document, separators=(",", ":"))
    (ROOT / "rl_agents/ddpg" / trained.FILE).write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
