"""The second moments of a kernel's inputs, which are all that a closed-form refit needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from kerf.nets.kernels import Kernel
from kerf.utils.arrays import Array

WIDEST = 5000
"""Beyond this many inputs only the diagonal of H is kept: the rest would take gigabytes."""


@dataclass(frozen=True, eq=False)
class Statistics:
    gram: Array
    """H = X^T X / n, damped: (groups, inputs, inputs), or its diagonal (groups, inputs)."""
    mean: Array
    """(groups, inputs): what was taken off X first. Zero where no bias can absorb a shift."""
    importance: Array
    """(groups, outputs): how much an error in each output moves the model's outputs."""

    @classmethod
    def of_shape(cls, shape: tuple[int, ...]) -> "Statistics":
        """Where nothing else is known. Every refit then comes down to working by magnitude."""
        groups, inputs, outputs = shape
        ones = np.ones((groups, inputs), np.float32)
        return cls(ones, 0 * ones, np.ones((groups, outputs), np.float32))

    @property
    def is_full(self) -> bool:
        return self.gram.ndim == 3

    @cached_property
    def diagonal(self) -> Array:
        return np.diagonal(self.gram, axis1=1, axis2=2) if self.is_full else self.gram

    @cached_property
    def inverse(self) -> Array:
        return spd_inverse(self.gram) if self.is_full else 1 / self.gram

    def of_inputs(self, kept: Array) -> "Statistics":
        gram = self.gram[:, kept[:, None], kept] if self.is_full else self.gram[:, kept]
        return Statistics(gram, self.mean[:, kept], self.importance)

    def energy(self, matrix: Array) -> Array:
        """w^T H w for each column w: the variance of the output that it makes."""
        product = self.gram @ matrix if self.is_full else self.gram[..., None] * matrix
        return (matrix * product).sum(axis=1)

    def error(self, matrix: Array, original: Array) -> float:
        return float((self.energy(matrix - original) * self.importance).sum())


def spd_inverse(matrices: Array) -> Array:
    """The inverses of a stack of positive definite matrices."""
    if len(matrices) == 1 and matrices.shape[-1] > 128:
        factor, failed = scipy.linalg.lapack.spotrf(matrices[0])
        if not failed:
            upper = scipy.linalg.lapack.spotri(factor)[0]
            return (upper + np.triu(upper, 1).T)[None]
    return np.linalg.inv(matrices)


class Moments:
    """Sums X^T X, and X^T Y if there are targets, a batch of rows at a time."""

    def __init__(self, kernel: Kernel, centred: bool) -> None:
        self._centred = centred
        self._full = kernel.layout.shape[1] <= WIDEST
        self.count = 0
        self._origin: Array | float = 0.0
        self._sums: list[Array] = []

    def add(self, rows: Array, targets: Array | None = None) -> None:
        if self._centred and not self.count:
            # Summing near the mean keeps float32 from cancelling.
            self._origin = rows.mean(axis=1, keepdims=True)
        rows = rows - self._origin
        columns = rows.transpose(0, 2, 1)
        parts = [rows.sum(axis=1), columns @ rows if self._full else np.square(rows).sum(axis=1)]
        if targets is not None:
            parts += [targets.sum(axis=1), columns @ targets]
        for total, part in zip(self._sums, parts, strict=False):
            total += part
        self._sums = self._sums or parts
        self.count += rows.shape[1]

    def statistics(self, importance: Array) -> Statistics:
        shift = self._shift
        gram = self._sums[1] / np.float32(self.count)
        if self._full:
            gram -= shift[:, :, None] * shift[:, None, :]
            diagonal = np.einsum("gii->gi", gram)
        else:
            gram -= shift**2
            diagonal = gram
        # With few rows for its inputs, a refit would learn the samples' noise.
        damping = min(0.003 + 0.1 * gram.shape[1] / self.count, 1.0)
        np.maximum(diagonal, 0, out=diagonal)
        floor = 0.1 * np.median(diagonal, axis=1, keepdims=True) + 1e-3 * diagonal.mean() + 1e-12
        diagonal += damping * (diagonal + floor)
        return Statistics(
            gram, shift + np.squeeze(self._origin, 1) if self._centred else shift, importance
        )

    def targets(self) -> tuple[Array, Array]:
        """The mean of Y (zero if not centred), and X^T Y / n."""
        mean = self._sums[2] / np.float32(self.count) * self._centred
        cross = self._sums[3] / np.float32(self.count)
        return mean, cross - self._shift[:, :, None] * mean[:, None, :]

    @property
    def _shift(self) -> Array:
        return self._sums[0] / np.float32(self.count) * self._centred


def row_picker(kernel: Kernel, share: float, rng: np.random.Generator) -> Callable[[int], Array]:
    """Chooses rows from a batch that is this share of the samples.

    Neighbouring patches say much the same, so some dozens of rows for each input are enough.
    """
    wanted = math.ceil(share * np.clip(48 * kernel.layout.shape[1], 8192, 49152))

    def pick(count: int) -> Array:
        return np.sort(rng.choice(count, min(wanted, count), replace=False))

    return pick
