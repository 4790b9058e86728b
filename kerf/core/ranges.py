"""The range of an 8-bit activation is calibrated from a histogram."""

from collections.abc import Sequence

import numpy as np

from kerf.utils.arrays import Array

LEVELS = 255
_SHIFT = 19
"""Dropping this many bits of a float32 leaves 16 bins for each power of two."""
_BINS = 1 << (32 - _SHIFT)
_COUNTED, _STEPS = 100_000, (1, 13, 59)
"""Of more values than this, every n-th is counted. A prime steps through all channels."""
_OFTEN = 0.02
_SHRINKS = np.geomspace(1, 1 / 16, 41)  # A range may end at these shares of the extremes.


class Histogram:
    """This counts values by their leading bits, so that one pass will do whatever their size."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)
        self.low = 0.0
        self.high = 0.0

    def add(self, values: Array) -> None:
        values = np.ascontiguousarray(values, np.float32).ravel()
        self.extend(values)
        step = next(x for x in _STEPS if values.size <= x * _COUNTED or x == _STEPS[-1])
        self._counts += step * np.bincount(values[::step].view(np.uint32) >> _SHIFT, None, _BINS)

    def extend(self, values: Array) -> None:
        """Take in the extremes of these values, without counting them."""
        self.low = float(values.min(initial=self.low))
        self.high = float(values.max(initial=self.high))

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


def is_bounded(batches: Sequence[Array]) -> bool:
    """Tell whether an input has limits that later samples will keep to, as an image has.

    That the columns of a table have kept to a range so far is no such promise.
    """
    first = batches[0]
    if first.dtype.kind not in "fiu" or _are_pixels(batches, 1) or _are_pixels(batches, LEVELS):
        return True
    if first.ndim < 3:
        return False
    # Colours share their limits. Each of many features has its own.
    widths = {x.shape[-1] for x in batches}
    width = first.shape[-1] if len(widths) == 1 and (first.shape[-1] > 4 or first.ndim < 4) else 1
    samples = [x.reshape(len(x), -1, width) for x in batches]
    for end in (np.min, np.max):
        extreme = end([end(x, axis=(0, 1)) for x in samples], axis=0)
        # At a limit, values pile up within a sample. Windows that overlap only share a peak.
        piled = np.concatenate([(x == extreme).sum(axis=1) > 1 for x in samples])
        if not (piled.mean(axis=0) > _OFTEN).all():
            return False
    return True


def _are_pixels(batches: Sequence[Array], scale: float) -> bool:
    """Whole numbers up to 255 are pixels if they reach it, or have an image's axes."""
    peak = scale * max(float(x.max(initial=0)) for x in batches)
    if not (LEVELS / 4 if batches[0].ndim > 3 else LEVELS) - 1e-3 < peak < LEVELS + 1e-3:
        return False
    scaled = (x * np.float32(scale) for x in batches)
    return all(x.min() >= 0 and np.abs(x - np.rint(x)).max() < 1e-3 for x in scaled)


def affine(low: float, high: float) -> tuple[float, int]:
    """Return the scale and the zero point that map a range around zero to -128 ... 127."""
    scale = (high - low) / LEVELS if high - low > 1e-12 else 1 / LEVELS
    return float(np.float32(scale)), int(np.clip(round(-low / scale) - 128, -128, 127))
