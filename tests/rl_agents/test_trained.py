import dataclasses
import json

import numpy as np
import pytest

from kerf.config import flags
from kerf.config.settings import Settings
from kerf.core.space import Score
from kerf.rl_agents.ddpg.agent import Agent
from kerf.rl_agents.ddpg.trained import trained_actions
from kerf.rl_agents.problem import Problem
from kerf.rl_agents.rl_helper import RLHelper
from kerf.rl_agents.searches import SEARCHES
from kerf.rl_agents.survey import factors, surveyed
from kerf.run.flagfile import flagfile
from kerf.stages.search import search_options
from kerf.utils.console import Console
from tests.helpers import ROOT, chain_for, quick
from tests.rl_agents.test_search import make_space

OWN = np.array([1.0, 3, 1, 2, 1, 2])


def damage(choice, together):
    """The first two units harm each other's work, which no probe of one unit can show."""
    each = OWN * (np.array(choice) / 30) ** 3
    return float(each.sum() + together * each[0] * each[1])


def problem_with(together, scale=1.0, size=10):
    space = make_space([(size, size)] * 6, 31, 0.4)
    units = [dataclasses.replace(unit, level_name="sparsity") for unit in space.units]
    return Problem(
        RLHelper(dataclasses.replace(space, units=units)),
        lambda choice, limit: Score(*[scale * damage(choice, together)] * 2),
        lambda unit: np.arange(31.0) ** 3,
        dict,
        20,
        search_options(Settings()),
        Console(quiet=True),
        affordable=200,
    )


def found(name, together):
    SEARCHES[name](problem := problem_with(together))
    assert problem.spent <= 20 and all(map(problem.helper.space.fits, problem.trials))
    return damage(problem.best.choice, together)


def test_where_damages_add_up_the_agent_keeps_the_solvers_plan_or_one_as_good():
    assert found("ddpg", 0) <= 1.02 * found("sensitivity", 0)


def test_where_sums_fail_the_agent_passes_the_solver():
    assert found("ddpg", 300) < 0.7 * found("sensitivity", 300)


def test_a_state_is_the_same_whatever_the_size_of_the_model_and_of_its_outputs():
    small, large = (
        surveyed(problem_with(0, *each)).facts.states() for each in [(1, 10), (50, 900)]
    )
    np.testing.assert_allclose(small, large, atol=1e-5)
    np.testing.assert_allclose(
        small[:, :4], [[1, 0, 0, depth / 5 - 0.5] for depth in range(6)], 1e-6
    )
    assert small[1, 4] > small[0, 4]  # The more sensitive unit keeps more.


def test_a_higher_action_spares_its_unit():
    survey, neutral = surveyed(problem_with(0)), np.full(6, 0.5)
    assert survey.plan(neutral + 0.4 * np.eye(6)[2])[2] < survey.plan(neutral)[2]


def test_the_shipped_actor_trusts_a_refit_more_after_rounding_than_after_removing_channels():
    _, bits, channels = factors(trained_actions(np.eye(3, 7, dtype=np.float32)))
    assert 0.2 < bits < 0.9 * channels < 5


def test_the_default_search_is_short_and_its_agent_serves_another_model(
    convnet, digits, tmp_path, monkeypatch
):
    restored, restore = [], Agent.restore
    monkeypatch.setattr(Agent, "restore", lambda *given: restored.append(1) or restore(*given))
    first = quick(convnet, digits, search="ddpg", output_dir=tmp_path, exports="keras")
    trials = first.report["stages"][0]["trials"]
    assert len(trials) <= 20
    assert json.loads((tmp_path / "agent.json").read_text())["version"] == 2
    other = {"search": "ddpg", "agent": str(tmp_path), "skip_layers": "stem", "rollouts": 8}
    other |= {"sparsity": 0.6}
    assert quick(convnet, digits, **other).report["after"]["sparsity"] == pytest.approx(0.6, 0.01)
    assert len(restored) == 1


def test_an_agent_of_the_first_release_brings_its_own_state_and_roll_outs(convnet, digits):
    stored = {"agent": str(ROOT / "tests/stored/agent-v1.json"), "ddpg_hidden": "4"}
    chains = [chain_for(convnet, digits, search="ddpg", **given) for given in (stored, {})]
    assert [chain.rollouts(chain.job) for chain in chains] == [200, 20]


def test_a_flagfile_repeats_the_search_of_the_release_that_wrote_it(tmp_path):
    (tmp_path / "flags.txt").write_text(flagfile(Settings()))
    old, new = ROOT / "tests/stored/release-1/finished/flags.txt", tmp_path / "flags.txt"
    states = [flags.parse([f"--flagfile={path}"]).ddpg_state for path in (old, new)]
    assert states == ["index", "portable"]
    assert flags.parse([f"--flagfile={old}", "--ddpg_state=portable"]).ddpg_state == "portable"
