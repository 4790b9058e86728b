"""The replay buffer holds the episodes that the agent learns from."""

from typing import NamedTuple

import numpy as np

from kerf.utils.arrays import Array

_FEWEST_EPISODES = 8  # The loss compares whole episodes, so a batch needs several.


class Transitions(NamedTuple):
    states: Array
    actions: Array
    rewards: Array
    next_states: Array
    done: Array
    returns: Array
    """This is the discounted reward that followed, to the end of the episode."""


class ReplayBuffer:
    """This holds whole episodes, all of one length. Its sizes count transitions."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._episodes: list[Transitions] = []

    def add(self, episode: Transitions) -> None:
        self._episodes.append(Transitions(*(part.astype(np.float32) for part in episode)))
        del self._episodes[: -max(self._capacity // len(episode.states), 1)]

    def clear(self) -> None:
        self._episodes.clear()

    def sample(self, batches: int, size: int, rng: np.random.Generator) -> Transitions:
        """Each array's first axes are the batch, the episode and the step."""
        count = max(size // len(self._episodes[0].states), _FEWEST_EPISODES)
        chosen = [
            self._episodes[i] for i in rng.integers(len(self._episodes), size=batches * count)
        ]
        columns = map(np.stack, zip(*chosen, strict=True))
        return Transitions(*(x.reshape(batches, count, *x.shape[1:]) for x in columns))
