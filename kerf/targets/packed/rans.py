"""An entropy coder for streams of bytes: interleaved rANS (Duda, 2013), with a table for each.

Symbol i belongs to lane i mod L, and NumPy advances all lanes at once. The arithmetic is all in
integers and is part of the file format, which is why no library's coder stands in for it.
"""

from collections.abc import Sequence

import numpy as np

from kerf.utils.arrays import Array

PRECISION = 16
LANE_LENGTH = 8192
_LOWEST = np.uint64(1 << 31)
_BITS, _WORD = np.uint64(PRECISION), np.uint64(32)


def table_of(symbols: Array) -> bytes:
    """The first symbol that occurs, then a one-byte count for it and each one up to the last."""
    counts = np.bincount(symbols)
    first = int(np.argmax(counts > 0))
    wanted = counts[first:] * (int(_weights(np.array(255))) / counts.max())
    codes = np.searchsorted(_weights(np.arange(1, 256)), wanted / 1.03) + 1
    return bytes([first, *np.where(wanted > 0, np.minimum(codes, 255), 0).tolist()])


def _weights(codes: Array) -> Array:
    """A byte as a tiny float: four bits of exponent, four of mantissa. 0 is none."""
    return np.where(codes > 0, (16 + codes % 16) << (codes // 16), 0)


def frequencies(table: bytes) -> Array:
    """For all 256 symbols. They sum to 2^PRECISION."""
    if not 2 <= len(table) <= 257 - table[0] or not any(table[1:]):
        raise ValueError("a table of the entropy coder is not valid")
    weights = np.zeros(256, np.int64)
    weights[table[0] :][: len(table) - 1] = _weights(np.array(list(table[1:]), np.int64))
    counts = weights * ((1 << PRECISION) - np.count_nonzero(weights)) // weights.sum()
    counts += weights > 0
    counts[np.argmax(counts)] += (1 << PRECISION) - counts.sum()
    return counts


def coded_bytes(symbols: Array, table: bytes) -> float:
    counts = np.bincount(symbols, minlength=256)
    return float(counts @ (PRECISION - np.log2(np.maximum(frequencies(table), 1)))) / 8


def _lanes(count: int) -> int:
    return -(-count // LANE_LENGTH)


def _joined(tables: Sequence[bytes]) -> tuple[Array, Array]:
    """By stream * 256 + symbol: the frequency, and the start among all streams' slots."""
    sizes = np.concatenate([frequencies(table) for table in tables]).astype(np.uint64)
    return sizes, np.cumsum(sizes) - sizes


def encode(streams: Sequence[Array], tables: Sequence[bytes]) -> bytes:
    """Each lane's 64-bit state, then the 32-bit words in the order that decoding takes them."""
    ends = np.cumsum([0, *map(len, streams)])[1:]
    if not len(ends) or not ends[-1]:
        return b""
    symbols, (sizes, starts) = np.concatenate(streams), _joined(tables)
    lanes = _lanes(len(symbols))
    states, words = np.full(lanes, _LOWEST), []
    for first in reversed(range(0, len(symbols), lanes)):
        row = symbols[first : first + lanes]
        keys = 256 * ends.searchsorted(np.arange(first, first + len(row)), "right") + row
        size, state = sizes[keys], states[: len(row)]
        full = (state >> np.uint64(63 - PRECISION)) >= size
        words.append(state[full].astype("<u4"))
        state[full] >>= _WORD
        state[:] = ((state // size) << _BITS) + state % size + starts[keys] % (1 << PRECISION)
    return states.astype("<u8").tobytes() + np.concatenate(words[::-1]).tobytes()


def decode(data: bytes, lengths: Sequence[int], tables: Sequence[bytes]) -> list[Array]:
    """Raises ValueError unless the data is exactly what `encode` gives for such streams."""
    count, lanes = sum(lengths), _lanes(sum(lengths))
    if len(data) < 8 * lanes or len(data) % 4 or (data and not count):
        raise ValueError("the coded weights have the wrong length")
    if not count:
        return [np.zeros(0, np.uint8) for _ in lengths]
    ends, (sizes, starts) = np.cumsum(lengths), _joined(tables)
    states = np.frombuffer(data, "<u8", lanes).astype(np.uint64)
    words, taken = np.frombuffer(data[8 * lanes :], "<u4"), 0
    symbols = np.empty(count, np.uint8)
    for first in range(0, count, lanes):
        state = states[: count - first]
        streams = ends.searchsorted(np.arange(first, first + len(state)), "right")
        slots = (streams.astype(np.uint64) << _BITS) + state % (1 << PRECISION)
        keys = starts.searchsorted(slots, "right") - 1
        symbols[first : first + lanes] = keys % 256
        state[:] = sizes[keys] * (state >> _BITS) + slots - starts[keys]
        (low,) = np.nonzero(state < _LOWEST)
        if taken + len(low) > len(words):
            raise ValueError("the coded weights end too soon")
        state[low] = (state[low] << _WORD) | words[taken : taken + len(low)]
        taken += len(low)
    if taken != len(words) or (states != _LOWEST).any():
        raise ValueError("the coded weights don't decode")
    return np.split(symbols, ends[:-1])
