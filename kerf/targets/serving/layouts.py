"""A weight is stored in the layout that takes the fewest bytes. This loads no TensorFlow."""

from typing import NamedTuple

import numpy as np

from kerf.utils.arrays import Array

_MASK_BYTES = 480
_CODE_BYTES = 720
"""These are the bytes of the nodes that expand a mask and codes, so small weights stay plain."""


class Storage(NamedTuple):
    size: float
    """This is in bytes."""
    masked: bool
    """A bit for each value says whether it is zero, and only the others are stored."""
    width: int | None
    """Each stored value is a code of this many bits, which indexes a table."""


def best_layout(values: Array, count: int) -> Storage:
    """Return the layout for `count` values like these. Only integers are given codes."""
    nonzero, item_bytes = count * np.count_nonzero(values) / max(values.size, 1), values.itemsize
    widths = (8, 8)  # These bits tell all the values apart, and these the nonzero ones.
    if values.dtype == np.int8:
        used = np.bincount(values.ravel().view(np.uint8), minlength=256) > 0
        widths = (_bits_for(used.sum()), _bits_for(used[1:].sum()))
    layouts = []
    for masked, stored, width in ((False, count, widths[0]), (True, nonzero, widths[1])):
        mask = masked * (count / 8 + _MASK_BYTES)
        layouts.append(Storage(mask + stored * item_bytes, masked, None))
        if width < 8:
            codes = stored * width / 8 + 2**width * item_bytes + _CODE_BYTES
            layouts.append(Storage(mask + codes, masked, width))
    return min(layouts, key=lambda layout: layout.size)


def _bits_for(count: int) -> int:
    return max(int(count - 1).bit_length(), 1)
