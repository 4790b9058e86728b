import dataclasses
import itertools
from functools import partial
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.evolution import evolution
from kerf.config.settings import Settings
from kerf.core.space import Score, Space, Unit, additive_cost
from kerf.rl_agents.allocation import exact, knapsack
from kerf.rl_agents.baselines import starting_plans
from kerf.rl_agents.ddpg.search import adjusted_plan
from kerf.rl_agents.finalists import promising
from kerf.rl_agents.problem import Problem
from kerf.rl_agents.rl_helper import RLHelper
from kerf.rl_agents.searches import SEARCHES
from kerf.rl_agents.swaps import Swaps, swapped
from kerf.stages.search import search_options
from kerf.utils.console import Console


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


OWN = np.array([1.0, 3, 1, 2, 1, 2])


def damages(choice, together):
    """The first two units harm each other's work, which no probe of one unit can show."""
    each = OWN * (np.array(choice) / 30) ** 3
    return each + together * each[0] * each[1] * (np.arange(6) < 2) / 2


def problem_with(together, rollouts=60, passes=None, **settings):
    space = make_space([(10, 10)] * 6, 31, 0.4)
    units = [dataclasses.replace(unit, level_name="sparsity") for unit in space.units]

    def score(choice, limit):
        value = float(damages(choice, together).sum())
        (passes if passes is not None else []).append((choice, 1 if value <= limit else 0.25))
        return Score(value, value if value <= limit else np.nan)

    return Problem(
        RLHelper(dataclasses.replace(space, units=units)),
        score,
        lambda unit: np.arange(31.0) ** 3,
        lambda: {"flat": [np.arange(31.0)] * 6},
        partial(damages, together=together),
        rollouts,
        search_options(Settings(**settings)),
        Console(quiet=True),
    )


def found(name, together, **more):
    SEARCHES[name](problem := problem_with(together, **more))
    return problem.best.divergence


@pytest.mark.parametrize(
    "search", [SEARCHES["ddpg"], SEARCHES["tpe"], SEARCHES["random"], evolution]
)
def test_searches_share_their_starts_and_improve_on_them_within_their_roll_outs(search):
    problem, starts = problem_with(300, passes=(passes := [])), problem_with(300)
    search(problem)
    starting_plans(starts)
    assert list(problem.trials)[: len(starts.trials)] == list(starts.trials)
    assert sum(np.count_nonzero(choice) == 1 for choice, _ in passes) >= 6
    assert 40 < sum(cost for _, cost in passes) <= problem.spent <= 61
    assert all(problem.helper.space.fits(choice) for choice in problem.trials)
    assert problem.best.divergence < 0.9 * starts.best.divergence
    assert any(trial.dropped for trial in problem.trials.values()) and not problem.best.dropped


def test_the_agent_keeps_the_solvers_plan_where_damages_add_up_and_passes_it_elsewhere():
    assert found("ddpg", 0, rollouts=36) <= 1.01 * found("sensitivity", 0)
    assert found("ddpg", 300, rollouts=36) < 0.7 * found("sensitivity", 300)


def test_swaps_follow_the_agent_only_where_there_is_a_roll_out_for_each_unit():
    def sources(rollouts):
        SEARCHES["ddpg"](problem := problem_with(300, rollouts))
        return [name for name, _ in groupby(trial.source for trial in problem.trials.values())]

    assert sources(60)[-2:] == ["ddpg", "swap"] and sources(18)[-1] == "ddpg"


def test_an_agent_that_gains_nothing_leaves_its_roll_outs_to_the_swaps():
    SEARCHES["ddpg"](problem := problem_with(0, 200, ddpg_patience=60))
    assert 0 < sum(trial.cost for trial in problem.trials.values() if trial.source == "ddpg") < 7
    assert any(trial.source == "swap" for trial in problem.trials.values())


def test_the_search_stops_once_it_stalls():
    SEARCHES["ddpg"](problem := problem_with(0, 500, ddpg_patience=10))
    assert sum(trial.source in ("ddpg", "swap") for trial in problem.trials.values()) == 10


def test_proposed_swaps_get_further_than_as_many_blind_ones():
    def reached(seed, blind):
        starting_plans(problem := problem_with(300))
        rng, swaps = np.random.default_rng(seed), Swaps(problem)
        for _ in range(25):
            best = problem.best.choice
            problem.score("", swapped(problem.helper, best, rng) if blind else swaps.proposal(rng))
        return problem.best.divergence

    proposed, blind = (np.mean([reached(seed, x) for seed in range(8)]) for x in (False, True))
    assert proposed < 0.96 * blind


@pytest.mark.parametrize("name", ["ddpg", "random", "tpe"])
def test_choices_with_one_outcome_are_scored_once(name):
    problem = problem_with(300, passes=(passes := []))
    problem.outcome = lambda choice: tuple(level // 4 for level in choice)
    SEARCHES[name](problem)
    outcomes = [problem.outcome(choice) for choice, _ in passes if np.count_nonzero(choice) > 1]
    assert len(set(outcomes)) == len(outcomes) > 10


def test_a_state_tells_what_a_unit_costs_beside_the_others_in_any_model():
    problem = problem_with(300)
    curves, choice = starting_plans(problem), (20,) * 6
    states = problem.helper.states(curves, choice, shares := problem.in_context(choice))
    np.testing.assert_allclose(states[:, :4], [[1, 0, 0, x / 5 - 0.5] for x in range(6)], 1e-6)
    assert states[1, 5] > states[0, 5] and (states[:, -1] > 0).tolist() == [True] * 2 + [False] * 4
    larger = problem.helper.states([900 * curve for curve in curves], choice, shares)
    np.testing.assert_allclose(states, larger, atol=1e-5)


def test_a_higher_action_spares_its_unit():
    problem, neutral = problem_with(0), np.full(6, 0.5)
    plan = partial(adjusted_plan, problem, starting_plans(problem))
    assert plan(neutral + 0.4 * np.eye(6)[2])[2] < plan(neutral)[2]


def test_backward_passes_stand_in_for_probes_where_roll_outs_are_few():
    problem = problem_with(0, rollouts=10, passes=(passes := []))
    SEARCHES["sensitivity"](problem)
    assert all(np.count_nonzero(choice) > 1 for choice, _ in passes) and problem.spent <= 10
    assert problem.best.divergence < 1.05 * found("sensitivity", 0)


def test_the_best_cheap_plan_is_a_finalist_and_a_hopeless_one_is_not():
    SEARCHES["random"](problem := problem_with(3))
    first, second, *rest = (problem.trials[choice] for choice in promising(problem))
    assert first == problem.best and (first.source, second.source) == ("random", "sensitivity")
    assert rest and all(x.divergence <= 1.5 * first.divergence for x in rest)


def test_the_plan_of_sensitivity_is_a_finalist_however_badly_it_scores():
    SEARCHES["ddpg"](problem := problem_with(3))
    for choice, trial in problem.trials.items():
        if trial.source == "sensitivity":
            problem.trials[choice] = trial._replace(divergence=10 * trial.divergence)
    assert problem.trials[promising(problem)[1]].source == "sensitivity"
