"""A weight is stored in the layout that takes the fewest bytes. This loads no TensorFlow."""

from typing import NamedTuple

_MASK_BYTES = 480
_CODE_BYTES = 720
"""These are the bytes of the nodes that expand a mask and codes, so small weights stay plain."""


class Layout(NamedTuple):
    size: float
    """This is in bytes."""
    masked: bool
    """A bit for each value says whether it is zero, and only the others are stored."""
    width: int | None
    """Each stored value is a code of this many bits, which indexes a table."""


def best_layout(count: int, nonzero: float, item_bytes: int, widths: tuple[int, int]) -> Layout:
    """`widths` are the bits that tell all the values apart, and those that tell the nonzero."""
    layouts = []
    for masked, stored, width in ((False, count, widths[0]), (True, nonzero, widths[1])):
        mask = masked * (count / 8 + _MASK_BYTES)
        layouts.append(Layout(mask + stored * item_bytes, masked, None))
        if width < 8:
            codes = stored * width / 8 + 2**width * item_bytes + _CODE_BYTES
            layouts.append(Layout(mask + codes, masked, width))
    return min(layouts, key=lambda layout: layout.size)
