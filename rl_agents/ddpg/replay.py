"""The replay buffer."""

from typing import NamedTuple

import numpy as np

from kerf.utils.arrays import Array


class Transitions(NamedTuple):
    states: Array
    actions: Array
    rewards: Array
    next_states: Array
    done: Array
    returns: Array
    """The discounted reward that followed, to the end of the episode."""


class ReplayBuffer:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._columns: list[Array] = []
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, transitions: Transitions) -> None:
        if not self._columns:
            self._columns = [
                np.zeros((self._capacity, *part.shape[1:]), np.float32) for part in transitions
            ]
        slots = (self._added + np.arange(len(transitions.states))) % self._capacity
        for column, part in zip(self._columns, transitions, strict=True):
            column[slots] = part
        self._added += len(slots)

    def sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> Transitions:
        slots = rng.integers(len(self), size=shape)
        return Transitions(*(column[slots] for column in self._columns))
