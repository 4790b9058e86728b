import dataclasses

import keras
import numpy as np
import pytest

from kerf.config.settings import Settings
from kerf.rl_agents.ddpg.agent import Agent
from kerf.rl_agents.ddpg.networks import initial_weights, soft_update
from kerf.rl_agents.ddpg.replay import ReplayBuffer, Transitions
from kerf.stages.search import search_options
from tests.helpers import noise

DEFAULTS = search_options(Settings()).ddpg


def steer(agent, rng, spread):
    """Push a point on a line to the origin in five steps. Returns its distance at the end."""
    position, states, actions = rng.uniform(-1, 1), [], []
    for step in range(5):
        states.append(np.float32([position, step / 5]))
        actions.append(np.clip(agent.act(states[-1][None])[0] + rng.normal(0, spread), 0, 1))
        position += 0.6 * (actions[-1][0] - 0.5)
    # Only the last step is rewarded, so the earlier ones can learn only through the targets.
    agent.remember(np.array(states), np.array(actions), np.array([0, 0, 0, 0, -abs(position)]))
    return abs(position)


@pytest.mark.parametrize("seed", [0, 1])
def test_learns_a_control_task_from_a_delayed_reward(seed):
    settings = dataclasses.replace(
        DEFAULTS, return_mix=0.0, tau=0.05, batch_size=64, hidden=(32, 32)
    )
    agent, rng = Agent(2, 1, settings, seed), np.random.default_rng(seed)
    assert np.mean([steer(agent, rng, 0) for _ in range(30)]) > 0.3
    for _ in range(160):
        agent.perturb(0.02)
        steer(agent, rng, 0.3)
        agent.learn(20)
    agent.perturb(0)
    assert np.mean([steer(agent, rng, 0) for _ in range(30)]) < 0.15


@pytest.mark.parametrize("tau", [0, 0.01, 0.5, 1])
def test_soft_update_matches_its_formula(tau):
    old, new = noise(3, 4), noise(3, 4, seed=1)
    target = keras.Variable(old)
    soft_update([target], [keras.Variable(new)], tau)
    np.testing.assert_allclose(target.numpy(), (1 - tau) * old + tau * new, atol=1e-6)


def test_soft_update_refuses_a_bad_tau_or_shape():
    with pytest.raises(ValueError, match="tau"):
        soft_update([], [], 1.5)
    with pytest.raises(ValueError, match="shapes"):
        soft_update([keras.Variable(noise(3, 4))], [keras.Variable(noise(1, 4))], 0.1)


def test_targets_start_as_copies_and_the_actor_is_held_near_an_example():
    agent = Agent(3, 1, dataclasses.replace(DEFAULTS, l2=1e-5, dropout=0.1), 0)
    pairs = zip(agent.actor + agent.critic, agent.target_actor + agent.target_critic, strict=True)
    assert all(a is not b and np.array_equal(a, b) for a, b in pairs)
    states, actions = np.eye(3, dtype=np.float32), np.array([[0.2], [0.9], [0.5]])
    agent.remember(states, actions, np.ones(3))
    agent.learn(200, example=(states, actions))
    agent.perturb(0)
    np.testing.assert_allclose(agent.act(states), actions, atol=0.05)
    assert not np.array_equal(agent.critic[0], agent.target_critic[0])


def test_the_output_layer_starts_small_with_normalised_columns():
    hidden, _, output, _ = initial_weights([5, 7, 2], np.random.default_rng(0))
    np.testing.assert_allclose(np.linalg.norm(hidden, axis=0), 1, rtol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(output, axis=0), 0.01, rtol=1e-5)


def test_a_full_buffer_forgets_the_oldest():
    buffer = ReplayBuffer(5)
    for start in (0, 2, 4):
        buffer.add(Transitions(*[np.arange(start, start + 2)] * 6))
    (episodes,) = buffer.sample(1, 100, np.random.default_rng(0)).rewards
    assert set(map(tuple, episodes)) == {(2, 3), (4, 5)}
