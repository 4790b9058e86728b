"""A sparsity pattern decides which weights of a matrix stay, given a score for each."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from kerf.core.errors import KerfError
from kerf.utils.arrays import Array


class Pattern(ABC):
    @abstractmethod
    def keep(self, scores: Array, zeros: int) -> Array:
        """Return a mask over (groups, inputs, outputs) that drops at least `zeros` low scorers."""


class Unstructured(Pattern):
    def keep(self, scores: Array, zeros: int) -> Array:
        mask = np.ones(scores.size, dtype=bool)
        if zeros:
            mask[np.argpartition(scores.ravel(), zeros - 1)[:zeros]] = False
        return mask.reshape(scores.shape)


@dataclass(frozen=True)
class NOfM(Pattern):
    """This keeps `n` of every `m` consecutive inputs."""

    n: int
    m: int

    @property
    def sparsity(self) -> float:
        return 1 - self.n / self.m

    def keep(self, scores: Array, zeros: int) -> Array:
        runs = scores.reshape(len(scores), -1, self.m, scores.shape[-1])
        ranks = np.argsort(np.argsort(runs, axis=2, kind="stable"), axis=2)
        allowed = (ranks < self.m - self.n).reshape(scores.shape)
        if zeros >= allowed.sum():
            return ~allowed
        # On the way to the full pattern, the weakest of the weights that it drops go first.
        return Unstructured().keep(np.where(allowed, scores, np.inf), zeros)


@dataclass(frozen=True)
class Blocks(Pattern):
    """This drops whole blocks. Those at the edge of a matrix may be smaller."""

    inputs: int
    outputs: int

    def keep(self, scores: Array, zeros: int) -> Array:
        sizes = self._sums(np.ones(scores.shape, dtype=np.int64))
        order = np.argsort((self._sums(scores) / sizes).ravel(), kind="stable")
        already = np.cumsum(sizes.ravel()[order]) - sizes.ravel()[order]
        mask = np.ones(sizes.size, dtype=bool)
        mask[order[already < zeros]] = False
        rows, columns = np.arange(scores.shape[1]), np.arange(scores.shape[2])
        return mask.reshape(sizes.shape)[:, rows // self.inputs][:, :, columns // self.outputs]

    def _sums(self, values: Array) -> Array:
        values = np.add.reduceat(values, np.arange(0, values.shape[1], self.inputs), axis=1)
        return np.add.reduceat(values, np.arange(0, values.shape[2], self.outputs), axis=2)


def parse_pattern(text: str) -> Pattern:
    text = text.replace(" ", "").lower()
    if text == "unstructured":
        return Unstructured()
    if (match := re.fullmatch(r"(\d{1,4}):(\d{1,4})", text)) and 0 < int(match[1]) < int(match[2]):
        return NOfM(int(match[1]), int(match[2]))
    if match := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", text):
        return Blocks(int(match[1]), int(match[2]))
    raise KerfError(
        "--sparsity_pattern is unstructured, N:M with N below M (such as 2:4), or a block of "
        f"inputs x outputs (such as 4x1); got {text!r}."
    )


def zeros_for(sparsity: float, size: int) -> int:
    """Return the fewest zeros that reach this sparsity."""
    return min(math.ceil(sparsity * size - 1e-6), size)
