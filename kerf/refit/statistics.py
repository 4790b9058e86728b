"""A closed-form refit needs only the Hessian of a layer's squared error, H = X^T X / n."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import scipy.linalg

from kerf.core.errors import KerfError
from kerf.utils.arrays import Array

_WIDE = 1024
"""A narrower product stays in the processor's cache."""
WIDEST = 4608
"""This is a 3x3 convolution of 512 channels, whose Hessian takes 85 MB and seconds to factor. A
wider one is kept as equal blocks along its diagonal, so that time and memory grow only in
proportion to the inputs."""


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
        return [1 / x if self.is_diagonal else spd_inverse(x) for x in self.hessian]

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
        return (matrix * block_product(self.hessian, matrix)).sum(axis=1)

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
    if len(blocks) == 1:
        return blocks[0] @ matrix if blocks[0].ndim == 3 else blocks[0][..., None] * matrix
    pairs = zip(blocks, spans_of([block.shape[1] for block in blocks]), strict=True)
    return np.concatenate([block @ matrix[:, span] for block, span in pairs], axis=1)


def spd_inverse(matrices: Array) -> Array:
    """Invert a stack of positive definite matrices, by Cholesky where that is the faster."""
    if len(matrices) == 1 and matrices.shape[-1] > 128:
        factor, failed = scipy.linalg.lapack.spotrf(matrices[0])
        if not failed:
            upper = scipy.linalg.lapack.spotri(factor)[0]
            return (upper + np.triu(upper, 1).T)[None]
    return np.linalg.inv(matrices)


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
        self._origin: Array | float = 0.0
        self._sums: list[Array] = []
        self._waiting: list[list[Array]] = []

    def add(self, rows: Array, targets: Array | None = None, scales: Array | None = None) -> None:
        """Adding up a wide product costs as much as many rows do, so few rows wait for more."""
        scales = np.ones(rows.shape[1], np.float32) if scales is None else scales
        parts = [scales[None, :, None], rows, *([] if targets is None else [targets])]
        if not scales.any():
            return
        # A row that overflowed has the scale zero, and zero times infinity is not zero.
        self._waiting.append(parts if scales.all() else [each[:, scales > 0] for each in parts])
        self.count += float(np.square(scales).sum(dtype=float))
        width = rows.shape[2]
        if width < _WIDE or sum(each[0].size for each in self._waiting) >= width // 2:
            self._multiply()

    @np.errstate(over="ignore", invalid="ignore")
    def _multiply(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        scales, rows, *targets = (
            np.concatenate(each, axis=1) if len(each) > 1 else each[0]
            for each in zip(*waiting, strict=True)
        )

        def summed(scaled: Array) -> Array:
            return (scales.transpose(0, 2, 1) @ scaled)[:, 0]

        if self._centred and not self._sums:
            # Summing near the mean keeps float32 from cancelling.
            self._origin = summed(rows * scales)[:, None] / np.square(scales).sum()
        rows = rows - self._origin
        rows *= scales
        columns, parts = rows.transpose(0, 2, 1), [summed(rows)]
        if self._only_diagonal:
            parts.append(np.square(rows).sum(axis=1))
        else:
            parts += [columns[:, span] @ rows[:, :, span] for span in self._spans]
        for scaled in (each * scales for each in targets):
            parts += [summed(scaled), columns @ scaled]
        for total, part in zip(self._sums, parts, strict=False):
            total += part
        self._sums = self._sums or parts

    @np.errstate(over="ignore", invalid="ignore")  # An overflow gets an error of its own.
    def statistics(self, importance: Array) -> Statistics:
        self._multiply()
        shift, blocks = self._shift, []
        for span, total in zip(self._spans, self._sums[1:], strict=False):
            block, mean = total / np.float32(self.count), shift[:, span]
            block -= mean**2 if self._only_diagonal else mean[:, :, None] * mean[:, None, :]
            diagonal = block if self._only_diagonal else np.einsum("gii->gi", block)
            if not np.isfinite(diagonal).all():
                raise KerfError(
                    "On this data, values inside the model are too large to calibrate on in "
                    "float32. Check the data, --input_scale and --input_offset."
                )
            # With few rows for its inputs, a refit would learn the samples' noise.
            damping = min(0.003 + 0.1 * block.shape[1] / self.count, 1.0)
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
        mean = self._sums[-2] / np.float32(self.count) * self._centred
        cross = self._sums[-1] / np.float32(self.count)
        return mean, cross - self._shift[:, :, None] * mean[:, None, :]

    @property
    def _shift(self) -> Array:
        return self._sums[0] / np.float32(self.count) * self._centred
