"""This is a DDPG agent for actions in [0, 1]. It knows nothing of compression."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.rl_agents.ddpg.networks import (
    Adam,
    initial_weights,
    perceptron,
    soft_update,
    squashed_output,
)
from kerf.rl_agents.ddpg.replay import ReplayBuffer, Transitions
from kerf.utils.arrays import Array, generator


@dataclass(frozen=True)
class AgentOptions:
    """These are the --ddpg_* flags of the same names."""

    hidden: tuple[int, ...]
    actor_rate: float
    critic_rate: float
    tau: float
    gamma: float
    return_mix: float
    l2: float
    dropout: float
    layer_norm: bool
    batch_size: int
    buffer_size: int


class Agent:
    def __init__(self, states: int, actions: int, options: AgentOptions, seed: int) -> None:
        self._options = options
        self._rng = generator(seed, "agent")
        self.actor = initial_weights([states, *options.hidden, actions], self._rng)
        self.critic = initial_weights(
            [states + (1 + states) * actions, *options.hidden, 1], self._rng
        )
        self.target_actor = [tf.Variable(weight) for weight in self.actor]
        self.target_critic = [tf.Variable(weight) for weight in self.critic]
        self._explorer = [weight.numpy() for weight in self.actor]
        self._actor_optimizer = Adam(self.actor, options.actor_rate)
        self._critic_optimizer = Adam(self.critic, options.critic_rate)
        self.replay = ReplayBuffer(options.buffer_size)

        rows = tf.TensorSpec((None, states)), tf.TensorSpec((None, actions))
        self._judge = _traced(lambda s, a: self._value(self.critic, s, a), rows)
        self._update = _traced(self._updates)

    def perturb(self, spread: float) -> None:
        """Act from now on with the current actor plus parameter noise (Plappert et al., 2018)."""
        weights = (weight.numpy() for weight in self.actor)
        self._explorer = [w + self._rng.normal(0, spread * w.std(), w.shape) for w in weights]

    def act(self, states: Array) -> Array:
        return squashed_output(self._explorer, states, self._options.layer_norm)

    def weights(self) -> tuple[list[Array], list[Array]]:
        """Return the actor's and the critic's."""
        return [w.numpy() for w in self.actor], [w.numpy() for w in self.critic]

    def restore(self, actor: list[Array], critic: list[Array]) -> None:
        variables = [*self.actor, *self.critic, *self.target_actor, *self.target_critic]
        for variable, values in zip(variables, [*actor, *critic] * 2, strict=True):
            variable.assign(values)

    def value(self, states: Array, actions: Array) -> Array:
        return self._judge(states, actions.astype(np.float32)).numpy()

    def remember(self, states: Array, actions: Array, rewards: Array) -> None:
        """Store one whole episode."""
        returns = rewards.astype(float)
        for step in reversed(range(len(returns) - 1)):
            returns[step] += self._options.gamma * returns[step + 1]
        done = np.arange(len(states)) == len(states) - 1
        following = np.roll(states, -1, axis=0)
        self.replay.add(Transitions(states, actions, rewards, following, done, returns))

    def learn(
        self,
        steps: int,
        baseline: float = 0.0,
        scale: float = 1.0,
        example: tuple[Array, Array] | None = None,
    ) -> None:
        """Update both networks from the replay buffer.

        `baseline` comes off each episode's last reward, and rewards are divided by `scale`. The
        actor is held near the `example` (states, actions), if there is one.
        """
        batches = self.replay.sample(steps, self._options.batch_size, self._rng)
        batches = batches._replace(
            rewards=((batches.rewards - baseline * batches.done) / scale).astype(np.float32),
            returns=((batches.returns - baseline) / scale).astype(np.float32),
        )
        seeds = self._rng.integers(2**30, size=(steps, 2))
        self._update(batches, seeds, example and [part.astype(np.float32) for part in example])

    def _policy(self, weights: list[Any], states: Any, seed: Any = None) -> Any:
        options = self._options
        return tf.sigmoid(perceptron(weights, states, options.layer_norm, options.dropout, seed))

    def _value(self, weights: list[Any], states: Any, actions: Any, seed: Any = None) -> Any:
        # With these products, the slope of each unit's action is a weight of the first layer.
        moves = _MOVE_SCALE * (actions - 0.5)
        products = [states * move[:, None] for move in tf.unstack(moves, axis=1)]
        x = tf.concat([states, moves, *products], axis=-1)
        return perceptron(weights, x, self._options.layer_norm, self._options.dropout, seed)[:, 0]

    def _step(self, batch: Transitions, seed: Any, example: Any) -> None:
        """Update both networks once.

        critic: minimise (1 - mix) * Huber(Q(s, a) - r - gamma * Q'(s', mu'(s')))
                         + mix * Huber(an episode's mean of Q(s, a) - observed return)
        actor:  maximise Q(s, mu(s))

        Through the mean, the steps of an episode share out the credit for its return.
        """
        options, episodes = self._options, batch.returns.shape
        batch = Transitions(*(tf.reshape(part, (-1, *part.shape[2:])) for part in batch))
        ahead = self._policy(self.target_actor, batch.next_states)
        future = (1 - batch.done) * self._value(self.target_critic, batch.next_states, ahead)
        target = batch.rewards + options.gamma * future

        def critic_loss() -> Any:
            values = self._value(self.critic, batch.states, batch.actions, seed)
            missed = tf.reduce_mean(tf.reshape(values - batch.returns, episodes), axis=1)
            mix = options.return_mix
            return (1 - mix) * _huber(values - target) + mix * _huber(missed)

        def actor_loss() -> Any:
            actions = self._policy(self.actor, batch.states, seed + 99)
            loss = -tf.reduce_mean(self._value(self.critic, batch.states, actions))
            return loss if example is None else loss + _PULL * self._distance(*example)

        self._minimise(critic_loss, self._critic_optimizer)
        self._minimise(actor_loss, self._actor_optimizer)
        soft_update(self.target_critic, self.critic, options.tau)
        soft_update(self.target_actor, self.actor, options.tau)

    def _distance(self, states: Any, actions: Any) -> Any:
        return tf.reduce_mean(tf.square(self._policy(self.actor, states) - actions))

    def _minimise(self, loss: Callable[[], Any], optimizer: Adam) -> None:
        weights = optimizer.weights
        with tf.GradientTape() as tape:
            total = loss()
            if self._options.l2:
                total += self._options.l2 * tf.add_n([tf.nn.l2_loss(w) for w in weights[::2]])
        optimizer.apply(tape.gradient(total, weights))

    def _updates(self, batches: Transitions, seeds: Any, example: Any) -> None:
        def once(index: Any) -> list[Any]:
            self._step(Transitions(*(part[index] for part in batches)), seeds[index], example)
            return [index + 1]

        tf.while_loop(lambda index: index < tf.shape(seeds)[0], once, [0], parallel_iterations=1)


_PULL = 50.0
"""This weighs the example against the critic: a slope of 4 in Q moves an action by 0.04."""
_MOVE_SCALE = 6.0
"""This brings the differences between good plans' actions to the size of the other features."""


def _huber(errors: Any) -> Any:
    return tf.reduce_mean(tf.where(tf.abs(errors) < 1, errors**2 / 2, tf.abs(errors) - 0.5))


def _traced(function: Callable[..., Any], signature: Any = None) -> Any:
    return tf.function(function, input_signature=signature, autograph=False)
