"""The error in a tensor is measured against the size of each channel and of each sample.

One figure for the whole tensor would hide a score beside a box in pixels, or a quiet recording
among loud ones.
"""

import numpy as np

from kerf.utils.arrays import Array

_TINY = 1e-30


class Noise:
    """This sums errors over batches. Its figures are shares of the signal's power, at most 1."""

    def __init__(self) -> None:
        self.rows = 0
        self._sums: Array = np.zeros((4, 1))
        self._samples, self._sample_shares = 0, 0.0

    def add(self, got: Array, wanted: Array) -> None:
        got, wanted = (np.atleast_1d(x).astype(np.float64) for x in (got, wanted))
        if not wanted.size:
            return
        errors, squares = np.square(np.where(got == wanted, 0, got - wanted)), np.square(wanted)
        width = wanted.shape[-1] if wanted.ndim > 1 else 1
        sums = np.stack(
            [x.reshape(-1, width).sum(0) for x in (errors, wanted, squares, wanted == 0)]
        )
        if self.rows and self._sums.shape != sums.shape:  # The last axis has a free length.
            self._sums, sums = (x.sum(1, keepdims=True) for x in (self._sums, sums))
        self._sums, self.rows = self._sums + sums, self.rows + wanted.size
        error, power = (x.reshape(len(x), -1).sum(1) for x in (errors, squares))
        self._sample_shares += float(np.minimum(error / (power + _TINY), 1).sum())
        self._samples += len(wanted)

    @property
    def by_channel(self) -> float:
        """Return the mean over the channels of the squared error as a share of the variance."""
        error, mean, square, zeros = self._sums * self._sums.shape[1] / max(self.rows, 1)
        # A constant channel is judged by its size.
        variance = np.maximum(square - mean**2, 1e-4 * square)
        # A few samples say little of the spread of a channel that a ReLU mostly turns off.
        variance = np.where(zeros > 0.5, np.maximum(variance, variance.mean()), variance)
        return float(np.minimum(error / (variance + _TINY), 1).mean())

    @property
    def overall(self) -> float:
        """Return the squared error as a share of the variance, both summed over the channels."""
        error, mean, square, _ = self._sums * self._sums.shape[1] / max(self.rows, 1)
        return float(error.sum() / ((square - mean**2).sum() + _TINY))

    @property
    def by_sample(self) -> float:
        return self._sample_shares / max(self._samples, 1)
