"""Sequences are cut to their real lengths, so that padding takes no time and counts nowhere."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kerf.core.column import Column
from kerf.core.data import Lengths, Port, Samples
from kerf.utils.arrays import Array

MASK = "padding_mask"
"""KerasHub's text models have an input of this name, which is true at real tokens."""
_DRAWN = 256


def real_lengths(mask: Array) -> Array:
    """Return where each row's padding starts. A row of padding alone counts as one token."""
    return np.maximum((mask.astype(bool) * np.arange(1, mask.shape[1] + 1)).max(axis=1), 1)


def with_lengths(samples: Samples, read: Callable[[Array], Array]) -> Samples:
    """Put a sample of the mean length first, since FLOPs are counted and files timed on it."""
    lengths = read(
        samples.rows[places := np.unique(np.linspace(0, len(samples) - 1, _DRAWN, dtype=int))]
    )
    typical = int(np.abs(lengths - lengths.mean()).argmin())
    order = np.r_[places[typical], np.delete(np.arange(len(samples)), places[typical])]
    return replace(samples.select(order), lengths=Lengths(read, int(lengths[typical])))


def unpadded(samples: Samples, inputs: Sequence[Port], outputs: Sequence[Port]) -> Samples:
    """Trim tokens that came padded, where the model has a padding mask and takes any length."""
    if samples.lengths or not any(port.name == MASK and port.shape == (None,) for port in inputs):
        return samples
    mask = samples.inputs[MASK]
    free = {p.name for p in (*inputs, *outputs) if p.shape[:1] == (None,)}

    def lengths(rows: Array) -> Array:
        return real_lengths(mask.read(rows))

    def trimmed(column: Column) -> Column:
        return replace(column, read=lambda rows: column.read(rows)[:, : lengths(rows).max()])

    tokens, labels, weights = (
        {n: trimmed(x) if n in free and x.shape[:1] == mask.shape else x for n, x in side.items()}
        for side in (samples.inputs, samples.labels, samples.weights)
    )
    return with_lengths(replace(samples, inputs=tokens, labels=labels, weights=weights), lengths)
