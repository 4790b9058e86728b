"""A closed-form refit needs only the Hessian of a layer's squared error, H = X^T X / n."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kerf.core.errors import KerfError
from kerf.core.tensors import cholesky, gram, product
from kerf.utils.arrays import Array

_ROWS_AT_ONCE = 2048
"""A product of fewer rows is mostly the cost of starting it and of adding it up."""
WIDEST = 4608
"""This is a 3x3 convolution of 512 channels, whose Hessian takes 85 MB and seconds to factor. A
wider one is kept as equal blocks along its diagonal, so that time and memory grow only in
proportion to the inputs."""


class Factor(NamedTuple):
    """With its inputs in this order, from the least variance up, a Hessian's block is L L^T."""

    order: Array
    lower: Any
    inverse: Any
    """This is that of L."""

    @classmethod
    def of(cls, block: Array) -> "Factor":
        order = np.argsort(np.diagonal(block, axis1=1, axis2=2), axis=1, kind="stable")
        return cls(order, *cholesky(reordered(block, order, both=True)))


def reordered(matrices: Any, order: Array, both: bool = False) -> Any:
    """Put the rows of each group's matrix in its order, or both its rows and its columns."""
    matrices = tf.gather(matrices, order, batch_dims=1)
    return (
        tf.gather(tf.linalg.matrix_transpose(matrices), order, batch_dims=1) if both else matrices
    )


@dataclass(frozen=True, eq=False)
class Statistics:
    hessian: Sequence[Array]
    """Each damped block is (groups, n, n). A lone (groups, inputs) array is the diagonal only."""
    mean: Array
    """This (groups, inputs) was taken off X first. It is zero where no bias can absorb a shift."""
    importance: Array
    """This (groups, outputs) says how much an error in each output moves the model's outputs."""

    @classmethod
    def identity(cls, shape: tuple[int, ...]) -> "Statistics":
        """Stand in for a kernel with no calibration. Every solver then works by magnitude."""
        groups, inputs, outputs = shape
        ones = np.ones((groups, inputs), np.float32)
        return cls([ones], 0 * ones, np.ones((groups, outputs), np.float32))

    @property
    def is_diagonal(self) -> bool:
        return self.hessian[0].ndim == 2

    @cached_property
    def spans(self) -> list[slice]:
        return spans_of([block.shape[1] for block in self.hessian])

    @cached_property
    def diagonal(self) -> Array:
        if self.is_diagonal:
            return self.hessian[0]
        return np.concatenate([np.diagonal(x, axis1=1, axis2=2) for x in self.hessian], axis=1)

    @cached_property
    def inverse(self) -> list[Array]:
        if self.is_diagonal:
            return [1 / self.diagonal]
        factors = map(Factor.of, self.hessian)
        return [reordered(gram(x.inverse), x.order.argsort(), both=True).numpy() for x in factors]

    @cached_property
    def factors(self) -> list[Factor]:
        return [] if self.is_diagonal else [*map(Factor.of, self.hessian)]

    def solve(self, matrix: Array) -> Array:
        """Return H^-1 times the matrix."""
        parts = []
        for (order, _, inverse), span in zip(self.factors, self.spans, strict=True):
            part = tf.matmul(inverse, inverse @ reordered(matrix[:, span], order), transpose_a=True)
            parts.append(reordered(part, order.argsort()))
        return np.concatenate(parts, axis=1)

    def only_diagonal(self) -> "Statistics":
        return Statistics([self.diagonal], self.mean, self.importance)

    def of_inputs(self, kept: Array) -> "Statistics":
        """Return the statistics of these inputs alone, which must be in ascending order."""
        places = (within(kept, span) for span in self.spans)
        blocks = [
            block[:, rows] if self.is_diagonal else block[:, rows[:, None], rows]
            for block, rows in zip(self.hessian, places, strict=True)
            if len(rows)
        ]
        return Statistics(blocks, self.mean[:, kept], self.importance)

    def energy(self, matrix: Array) -> Array:
        """Return w^T H w for each column w, which is the variance of the output that it makes."""
        return np.einsum("gio,gio->go", matrix, block_product(self.hessian, matrix))

    def error(self, matrix: Array, original: Array) -> float:
        return float((self.energy(matrix - original) * self.importance).sum())

    def rescaled(self, matrix: Array, energy: Array) -> Array:
        """Give each output its variance back. Least squares shrinks it, and the loss compounds."""
        if self.is_diagonal:
            return matrix
        ratio = (energy + 1e-20) / (self.energy(matrix) + 1e-20)
        # An output that has lost over half of its amplitude is mostly noise, not worth raising.
        return matrix * np.clip(ratio, 1, 4)[:, None, :] ** 0.5


def spans_of(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def within(rows: Array, span: slice) -> Array:
    """Return the rows that lie in a block, counted from its start."""
    return rows[(rows >= span.start) & (rows < span.stop)] - span.start


def block_product(blocks: Sequence[Array], matrix: Array) -> Array:
    if blocks[0].ndim == 2:
        return blocks[0][..., None] * matrix
    if len(blocks) == 1:  # Joining would copy it.
        return product(blocks[0], matrix)
    pairs = zip(blocks, spans_of([block.shape[1] for block in blocks]), strict=True)
    return np.concatenate([product(block, matrix[:, span]) for block, span in pairs], axis=1)


def block_sizes(inputs: int) -> list[int]:
    return [len(part) for part in np.array_split(np.arange(inputs), math.ceil(inputs / WIDEST))]


class Moments:
    """This sums X^T X, and X^T Y if there are targets, a batch of rows at a time.

    A row with a scale s has the weight s^2, as in weighted least squares.
    """

    def __init__(self, inputs: int, centred: bool, only_diagonal: bool = False) -> None:
        self._centred, self._only_diagonal = centred, only_diagonal
        self._spans = spans_of([inputs] if only_diagonal else block_sizes(inputs))
        self.count = 0.0
        self._origin: Any = 0.0
        self._sums: list[Any] = []
        self._waiting: list[list[Any]] = []

    def add(self, rows: Array, targets: Array | None = None, scales: Array | None = None) -> None:
        scales = np.ones(rows.shape[1], np.float32) if scales is None else scales
        parts = [scales[None, :, None], rows, *([] if targets is None else [targets])]
        if not scales.any():
            return
        # A row that overflowed has the scale zero, and zero times infinity is not zero.
        parts = parts if scales.all() else [each[:, scales > 0] for each in parts]
        self._waiting.append([tf.convert_to_tensor(each, tf.float32) for each in parts])
        self.count += float(np.square(scales).sum(dtype=float))
        if sum(each[0].shape[1] for each in self._waiting) >= _ROWS_AT_ONCE:
            self._multiply()

    def _multiply(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        scales, rows, *targets = (tf.concat(each, axis=1) for each in zip(*waiting, strict=True))

        def summed(scaled: Any) -> Any:
            return tf.matmul(scales, scaled, transpose_a=True)[:, 0]

        if self._centred and not self._sums:
            # Summing near the mean keeps float32 from cancelling.
            self._origin = summed(rows * scales)[:, None] / tf.reduce_sum(tf.square(scales))
        parts = [summed(rows := (rows - self._origin) * scales)]
        if self._only_diagonal:
            parts.append(tf.reduce_sum(tf.square(rows), 1))
        else:
            parts += [gram(rows[:, :, span]) for span in self._spans]
        for scaled in (each * scales for each in targets):
            parts += [summed(scaled), tf.matmul(rows, scaled, transpose_a=True)]
        self._sums = [*map(tf.add, self._sums, parts)] or parts

    @np.errstate(over="ignore", invalid="ignore")  # An overflow gets an error of its own.
    def statistics(self, importance: Array, fresh: float = 1.0) -> Statistics:
        """`fresh` is the share of the samples that are no copies of others."""
        self._multiply()
        shift, blocks = self._shift, []
        for span, total in zip(self._spans, self._sums[1:], strict=False):
            block, mean = (total / self.count).numpy(), shift[:, span]
            block -= mean**2 if self._only_diagonal else mean[:, :, None] * mean[:, None, :]
            diagonal = block if self._only_diagonal else np.einsum("gii->gi", block)
            if not np.isfinite(diagonal).all():
                raise KerfError(
                    "On this data, values inside the model are too large to calibrate on in "
                    "float32. Check the data, --input_scale and --input_offset."
                )
            # With few rows for its inputs, a refit would learn the samples' noise.
            damping = min(0.003 + 0.1 * block.shape[1] / (fresh * self.count), 1.0)
            np.maximum(diagonal, 0, out=diagonal)
            # The floor keeps the Hessian invertible where inputs are dead.
            floor = 0.1 * np.median(diagonal, axis=1, keepdims=True) + 1e-3 * diagonal.mean()
            diagonal += damping * (diagonal + (floor + 1e-12))
            blocks.append(block)
        mean = shift + np.squeeze(self._origin, 1) if self._centred else shift
        return Statistics(blocks, mean, importance)

    def targets(self) -> tuple[Array, Array]:
        """Return the mean of Y (zero if not centred), and X^T Y / n."""
        self._multiply()
        mean = (self._sums[-2] / self.count).numpy() * self._centred
        cross = (self._sums[-1] / self.count).numpy()
        return mean, cross - self._shift[:, :, None] * mean[:, None, :]

    @property
    def _shift(self) -> Array:
        return (self._sums[0] / self.count).numpy() * self._centred
