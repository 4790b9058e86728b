import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerf.config.settings import Settings
from kerf.core.space import Score, Space, Unit, additive_cost
from kerf.rl_agents.allocation import exact, knapsack
from kerf.rl_agents.baselines import starting_plans
from kerf.rl_agents.problem import Problem
from kerf.rl_agents.rl_helper import RLHelper, padded_shape
from kerf.rl_agents.searches import SEARCHES
from kerf.stages.search import search_options
from kerf.utils.console import Console
from tests.helpers import chain_for


def make_space(shapes, levels, budget):
    kept = tuple(np.linspace(1, 0.1, levels))
    units = [Unit(f"u{i}", "dense", [np.zeros(s)], kept, kept) for i, s in enumerate(shapes)]
    sizes = [unit.parameters for unit in units]
    return Space(units, additive_cost([n * np.array(kept) for n in sizes], 0, sum(sizes)), budget)


@given(
    st.lists(st.tuples(st.integers(1, 300), st.floats()), min_size=1, max_size=8),
    st.integers(2, 12),
    st.floats(0.1, 1),
)
def test_any_actions_give_a_plan_within_budget_with_nothing_to_spare(units, levels, budget):
    sizes, actions = zip(*units, strict=True)
    space = make_space([(n, 2) for n in sizes], levels, budget)
    choice = RLHelper(space).plan(np.array(actions))
    used = sum(n * unit.kept[i] for n, unit, i in zip(sizes, space.units, choice, strict=True))
    assert used <= budget * sum(sizes) + 1e-6
    for size, level in zip(sizes, choice, strict=True):
        assert level == 0 or used + size * 0.9 / (levels - 1) > budget * sum(sizes)


def test_the_clamp_leaves_later_units_a_way_to_meet_the_budget():
    helper = RLHelper(make_space([(10, 10)] * 3, 10, 0.5))
    assert helper.clamp(np.zeros(3, dtype=int)).tolist() == [0, 6, 9]


def test_a_state_tells_the_unit_and_the_budget_used_and_left():
    helper = RLHelper(make_space([(10, 10), (2, 5, 10), (5, 2, 2, 10)], 10, 0.55))
    assert [padded_shape(u) for u in helper.space.units] == [
        (1, 1, 10, 10),
        (1, 2, 5, 10),
        (5, 2, 2, 10),
    ]
    states = helper.states((0, 9, 5))
    np.testing.assert_array_equal(states[:, :3], np.eye(3))
    # Of 400 weights, 220 may stay and 40 must. The first unit takes 90 of the other 180.
    np.testing.assert_allclose(
        states[:, -3:], [[0.75, 0, 1], [0.5, 0.5, 0.5], [0, 0.5, 0.5]], atol=1e-6
    )


@pytest.mark.parametrize("seed", range(5))
def test_allocation_finds_the_brute_force_optimum_on_any_rising_curves(seed):
    rng = np.random.default_rng(seed)
    space = make_space([(n, 10) for n in rng.integers(1, 30, 4)], 6, 0.5)
    curves = np.cumsum(rng.random((4, 6)) ** 4, axis=1)

    def damage(choice):
        return curves[range(4), choice].sum()

    feasible = [c for c in itertools.product(range(6), repeat=4) if space.fits(c)]
    assert damage(exact(RLHelper(space), curves)) == pytest.approx(min(map(damage, feasible)))


@pytest.mark.parametrize("seed", range(3))
def test_a_large_knapsack_is_solved_exactly_and_in_silence(seed, capfd):
    rng = np.random.default_rng(seed)
    prices = rng.integers(1, 40, (60, 1)) * np.arange(8, 0, -1)
    damages, room = np.cumsum(rng.random((60, 8)) ** 3, axis=1), int(0.45 * prices[:, 0].sum())
    least = np.zeros(room + 1)  # Whole prices allow a table of the least damage for each room.
    for row in zip(prices, damages, strict=True):
        options = [np.r_[[np.inf] * p, least[:-p] + d] for p, d in zip(*row, strict=True)]
        least = np.min(options, axis=0)
    chosen = (np.arange(60), knapsack(damages, prices, room))
    assert prices[chosen].sum() <= room and damages[chosen].sum() == pytest.approx(least[-1])
    assert knapsack(damages, prices, prices[:, -1].sum() - 1) is None
    assert capfd.readouterr() == ("", "")


def bowl(rollouts, **settings):
    """Six units, with an optimum that the cheap plans miss."""
    optimum = np.array([9, 21, 12, 18, 20, 10])

    def score(choice, limit):
        value = 10.0 + float(np.square(choice - optimum).sum())
        return Score(value, value if value <= limit else np.nan)

    return Problem(
        RLHelper(make_space([(10, 10)] * 6, 31, 0.55)),
        score,
        lambda unit: np.arange(31.0) ** 2,
        lambda: {"flat": [np.arange(31.0)] * 6},
        rollouts,
        search_options(Settings(**settings)),
        Console(quiet=True),
    )


@pytest.mark.parametrize(("name", "gain"), [("ddpg", 1.8), ("tpe", 1.2), ("random", 1.0)])
def test_searches_share_their_starts_and_samples_and_improve_on_them(name, gain):
    problem, starts = bowl(50, ddpg_state="index"), bowl(50)
    SEARCHES[name](problem)
    starting_plans(starts)
    assert list(problem.trials)[: len(starts.trials)] == list(starts.trials)
    assert 49 < problem.spent <= 50
    assert all(problem.helper.space.fits(choice) for choice in problem.trials)
    assert problem.best.divergence < starts.best.divergence / gain
    assert any(trial.dropped for trial in problem.trials.values()) == (name == "ddpg")
    assert not problem.best.dropped


def test_the_agent_stops_once_it_stalls():
    problem = bowl(500, ddpg_patience=10, ddpg_state="index")
    SEARCHES["ddpg"](problem)
    scores = [trial.divergence for trial in problem.trials.values()]
    assert len(scores) < 200 and min(scores[-10:]) >= 0.99 * min(scores[:-10])


def test_backward_passes_stand_in_for_too_many_probes(convnet, digits, monkeypatch):
    """Each probe is a pass, so the search must score fewer plans with one unit compressed."""
    found = {}
    for too_many in (4, 0):
        monkeypatch.setattr("kerf.stages.search._TOO_MANY", too_many)
        run = chain_for(convnet, digits, learner="mixed-quant", search="sensitivity", rollouts=1)
        found[too_many], divergence = [], run.first.divergence
        monkeypatch.setattr(run.first, "divergence", partial(noted, found[too_many], divergence))
        levels, trials = run.plan(run.first)
        found[too_many] = (found[too_many], min(trial.divergence for trial in trials))
    (probed, best), (estimated, near) = found.values()
    assert sum(np.count_nonzero(choice) == 1 for choice in probed) == len(levels)
    assert all(np.count_nonzero(choice) > 1 for choice in estimated) and near < 2 * best


def noted(calls, function, choice, *more):
    calls.append(choice)
    return function(choice, *more)
