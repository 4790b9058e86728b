"""The search's score, its finalists and its saved agents, on a real net."""

import json

import keras
import numpy as np
import pytest
from keras import layers

from kerf.config import flags
from kerf.evaluation.divergence import Comparison
from kerf.recovery.fine_tuning import damage
from kerf.rl_agents.baselines import same_share
from kerf.rl_agents.ddpg.agent import Agent
from kerf.rl_agents.ddpg.networks import squashed_output
from kerf.rl_agents.experience import read_agents
from kerf.rl_agents.rl_helper import RLHelper
from tests.helpers import ROOT, chain_for, noise, quick

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize(
    "given",
    [{"sparsity": 0.9}, {"learner": "channel-pruned", "keep_flops": 0.25}],
    ids=["sparse", "channels"],
)
def test_a_score_allows_for_the_refit_and_its_shares_add_up(given, convnet, digits):
    learner = chain_for(convnet, digits, **given).first
    job, choice = learner.job, same_share(RLHelper(learner.space))
    score = learner.divergence(choice).full
    plain = Comparison(job, learner.scorer.net, job.score_samples, learner.scoring_hooks())()
    shares = learner.shares(choice, [1.0] * len(choice))
    assert 0.5 < shares.sum() / score < 2  # They add up exactly only for a pure square.
    alone = learner.shares(
        tuple(2 * (unit == 1) for unit in range(len(choice))), [1.0] * len(choice)
    )
    assert alone[1] > 0 and np.abs(np.delete(alone, 1)).max() < 1e-3 * alone[1]
    refitted = Comparison(job, learner.apply(learner.levels_of(choice)).net, job.score_samples)()
    assert abs(np.log(score / refitted)) < abs(np.log(plain / refitted))


def test_a_score_does_not_undo_each_images_own_error_in_a_gate():
    images = keras.Input((8, 8, 32))
    means = layers.GlobalAveragePooling2D(keepdims=True)(images)
    gated = images * layers.Conv2D(32, 1, activation="sigmoid", name="gate")(means)
    outputs = layers.Dense(4)(layers.GlobalAveragePooling2D()(layers.Conv2D(32, 1)(gated)))
    model, x = keras.Model(images, outputs), noise(400, 1, 1, 32) + 0.1 * noise(400, 8, 8, 32)
    data = (x, model.predict(x, verbose=0))
    learner = chain_for(model, data, score_samples=64, loss="mse").first
    job, scorer = learner.job, learner.scorer
    scorer.assign("gate/kernel", 0 * scorer.originals["gate/kernel"])
    plain = Comparison(job, scorer.net, job.score_samples)()
    assert scorer.comparison(())() > 0.7 * plain > 0


def test_the_finalist_that_refits_best_is_kept_and_not_refitted_again(convnet, digits, monkeypatch):
    run = chain_for(convnet, digits, sparsity=0.9, search="random", rollouts=32)
    applied, apply = [], run.first.apply
    monkeypatch.setattr(run.first, "apply", lambda x: applied.append(x) or apply(x))
    result = run.run()
    finalists = [x["refitted"] for x in result.stages[0]["trials"] if x["refitted"] is not None]
    assert len(finalists) == len(set(finalists)) == len(applied) == 3
    assert damage(run.job, result.compressed) == pytest.approx(min(finalists))


def test_a_saved_agent_serves_another_model(convnet, digits, tmp_path, monkeypatch):
    restored, restore = [], Agent.restore
    monkeypatch.setattr(Agent, "restore", lambda *given: restored.append(1) or restore(*given))
    quick(convnet, digits, search="ddpg", rollouts=14, output_dir=tmp_path, exports="keras")
    assert json.loads((tmp_path / "agent.json").read_text())["version"] == 3
    other = {"search": "ddpg", "agent": str(tmp_path), "skip_layers": "stem", "rollouts": 8}
    result = quick(convnet, digits, sparsity=0.6, **other)
    assert result.report["after"]["sparsity"] == pytest.approx(0.6, 0.01) and len(restored) == 1


def test_a_portable_agent_of_version_2_acts_and_judges_as_it_did():
    path = STORED / "agent-v2.json"
    ((name, stored),) = json.loads(path.read_text())["agents"].items()
    agent, states, actions = read_agents(path)[name], noise(5, 8), noise(5, 1, seed=1)
    given = {"actor": [states[:, :7], states]}
    given["critic"] = [np.hstack([x, actions, x * actions]) for x in given["actor"]]
    for part, (old, new) in given.items():
        before = squashed_output([*map(np.array, stored[part])], old, True)
        np.testing.assert_allclose(squashed_output(getattr(agent, part), new, True), before, 1e-4)


@pytest.mark.parametrize("release", [1, 2])
def test_the_flags_of_a_run_that_chose_between_two_agents_still_open(release):
    assert flags.parse([f"--flagfile={STORED}/release-{release}/finished/flags.txt"]).ddpg_patience
