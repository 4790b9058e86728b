"""A sparsity pattern decides which weights of a matrix stay, given a score for each."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from kerf.core.errors import KerfError


class Pattern(ABC):
    @abstractmethod
    def keep(self, scores: Any, zeros: Any) -> Any:
        """Return a mask over (groups, inputs, outputs) that drops at least `zeros` low scorers."""


@dataclass(frozen=True)
class Unstructured(Pattern):
    def keep(self, scores: Any, zeros: Any) -> Any:
        flat = tf.reshape(scores, [-1])
        limit = tf.raw_ops.NthElement(input=flat, n=tf.maximum(zeros - 1, 0))
        ties = tf.cast(flat == limit, tf.int32)
        missing = zeros - tf.reduce_sum(tf.cast(flat < limit, tf.int32))
        return tf.reshape((flat > limit) | (ties * tf.cumsum(ties) > missing), tf.shape(scores))


@dataclass(frozen=True)
class NOfM(Pattern):
    """This keeps `n` of every `m` consecutive inputs."""

    n: int
    m: int

    @property
    def sparsity(self) -> float:
        return 1 - self.n / self.m

    def keep(self, scores: Any, zeros: Any) -> Any:
        shape = tf.shape(scores)
        runs = tf.reshape(scores, (-1, self.m, shape[2]))
        ranks = tf.argsort(tf.argsort(runs, axis=1, stable=True), axis=1)
        allowed = tf.reshape(ranks < self.m - self.n, shape)
        zeros = tf.minimum(zeros, tf.size(scores) // self.m * (self.m - self.n))
        # On the way to the full pattern, the weakest of the weights that it drops go first.
        return Unstructured().keep(tf.where(allowed, scores, math.inf), zeros)


@dataclass(frozen=True)
class Blocks(Pattern):
    """This drops whole blocks. Those at the edge of a matrix may be smaller."""

    inputs: int
    outputs: int

    def keep(self, scores: Any, zeros: Any) -> Any:
        shape, sizes = tf.shape(scores), self._sums(tf.ones_like(scores, tf.int32))
        means = self._sums(scores) / tf.cast(sizes, tf.as_dtype(scores.dtype))
        order = tf.argsort(tf.reshape(means, [-1]), stable=True)
        kept = tf.cumsum(tf.gather(tf.reshape(sizes, [-1]), order), exclusive=True) >= zeros
        mask = tf.reshape(tf.gather(kept, tf.math.invert_permutation(order)), tf.shape(sizes))
        mask = tf.gather(mask, tf.range(shape[1]) // self.inputs, axis=1)
        return tf.gather(mask, tf.range(shape[2]) // self.outputs, axis=2)

    def _sums(self, values: Any) -> Any:
        groups, rows, columns = tf.unstack(tf.shape(values), 3)
        values = tf.pad(values, [(0, 0), (0, -rows % self.inputs), (0, -columns % self.outputs)])
        shape = (groups, (rows - 1) // self.inputs + 1, self.inputs, -1, self.outputs)
        return tf.reduce_sum(tf.reshape(values, shape), (2, 4))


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
