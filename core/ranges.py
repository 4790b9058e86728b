"""The range of an 8-bit activation is calibrated from a histogram."""

import numpy as np

from kerf.utils.arrays import Array

LEVELS = 255
_SHIFT = 19
"""Dropping this many bits of a float32 leaves 16 bins for each power of two."""
_BINS = 1 << (32 - _SHIFT)
_SHRINKS = np.geomspace(1, 1 / 16, 41)  # A range may end at these shares of the extremes.


class Histogram:
    """This counts values by their leading bits, so that one pass will do whatever their size."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)
        self.low = 0.0
        self.high = 0.0

    def add(self, values: Array) -> None:
        values = np.ascontiguousarray(values, np.float32).ravel()
        if values.size:
            self.low = float(np.minimum(self.low, values.min()))
            self.high = float(np.maximum(self.high, values.max()))
            self._counts += np.bincount(values.view(np.uint32) >> _SHIFT, minlength=_BINS)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.high - self.low))

    def best_range(self) -> tuple[float, float]:
        """Return the range around zero with the least squared error from rounding and clipping."""
        bins = np.flatnonzero(self._counts).astype(np.uint32)
        centres = ((bins << _SHIFT) | (1 << (_SHIFT - 1))).view(np.float32).astype(float)
        centres, counts = np.clip(centres, self.low, self.high), self._counts[bins]
        lows, highs = self.low * _SHRINKS[:, None], self.high * _SHRINKS[:, None]
        below = np.square(np.maximum(lows - centres, 0)) @ counts
        above = np.square(np.maximum(centres - highs, 0)) @ counts
        # Zero is exact in every range, and after a ReLU it is half of all values.
        rounded = counts[np.abs(centres) > 1e-30].sum()
        errors = below[:, None] + above + rounded * np.square((highs.T - lows) / LEVELS) / 12
        low, high = np.unravel_index(np.argmin(errors), errors.shape)
        return float(lows[low, 0]), float(highs[high, 0])


def affine(low: float, high: float) -> tuple[float, int]:
    """Return the scale and the zero point that map a range around zero to -128 ... 127."""
    scale = (high - low) / LEVELS if high - low > 1e-12 else 1 / LEVELS
    return float(np.float32(scale)), int(np.clip(round(-low / scale) - 128, -128, 127))
