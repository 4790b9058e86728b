"""Turns named tensors into a list of descriptions and two blocks of bytes, and back, exactly."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from kerf.core.quantized import Integers
from kerf.targets.packed import rans
from kerf.utils.arrays import Array

DTYPES: dict[str, Any] = {
    "bool": np.dtype(bool),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    **{f"float{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{u}int{b}": np.dtype(f"<{u or 'i'}{b // 8}") for u in ("", "u") for b in (8, 16, 32, 64)},
}
_WIDTHS = (1, 2, 4, 8)
_DESCRIPTION = 12
"""About what it costs to describe one more stream."""


@dataclass(frozen=True)
class Coded:
    index: dict[str, Any]
    """For the manifest."""
    raw: bytes
    coded: bytes


def encode(tensors: Mapping[str, Array], integers: Mapping[str, Integers]) -> Coded:
    entries, streams = [], []
    pools: dict[int, list[Array]] = {width: [np.zeros(0, f"<u{width}")] for width in _WIDTHS}
    for name, tensor in tensors.items():
        coding, symbols, literals = _split(tensor, integers.get(name))
        entries.append([name, tensor.dtype.name, list(tensor.shape), len(literals), *coding])
        streams += [] if symbols is None else [symbols]
        pools[tensor.itemsize].append(literals)
    for width, parts in pools.items():
        # A float's exponent is far easier to predict than its mantissa, so each byte goes apart.
        pool = np.concatenate(parts).view(np.uint8).reshape(-1, width)
        streams += list(pool.T) if len(pool) else []
    tables = [_table(stream) for stream in streams]
    raw = b"".join(s.tobytes() for s, table in zip(streams, tables, strict=True) if not table)
    coded = rans.encode(
        [stream for stream, table in zip(streams, tables, strict=True) if table],
        [table for table in tables if table],
    )
    index = {"tensors": entries, "tables": [base64.b64encode(t).decode() for t in tables]}
    return Coded(index, raw, coded)


def _bits(tensor: Array) -> Array:
    """Compared as bit patterns, -0 differs from 0 and NaN equals itself."""
    return np.ascontiguousarray(tensor).ravel().view(f"<u{tensor.itemsize}")


def _split(tensor: Array, form: Integers | None) -> tuple[list[Any], Array | None, Array]:
    """The coding with its arguments, a byte for each value, and the values that go as they are."""
    bits = _bits(tensor)
    if form is not None and np.array_equal(_bits(form.floats()), bits):
        symbols = form.values.ravel().view(np.uint8) ^ np.uint8(128)
        return (
            ["grid", list(form.values.shape), list(form.scales.shape)],
            symbols,
            _bits(form.scales),
        )
    if len(bits) >= 16 and len(np.unique(bits[:1024])) <= 256:
        distinct = np.unique(bits)
        if len(distinct) <= min(256, len(bits) // 2):
            return ["table"], np.searchsorted(distinct, bits).astype(np.uint8), distinct
    if len(bits) >= 16 and np.count_nonzero(bits) < 0.99 * len(bits) - 4:
        return ["sparse"], (bits != 0).view(np.uint8), bits[bits != 0]
    return ["plain"], None, bits


def _table(stream: Array) -> bytes:
    """Empty for a stream that coding would not shorten."""
    table = rans.table_of(stream)
    shorter = rans.coded_bytes(stream, table) + len(table) + _DESCRIPTION < 0.99 * len(stream)
    return table if shorter else b""


def unpacked_bytes(index: Any) -> int:
    """Checks the descriptions, and gives the memory that their tensors will take."""
    total = 0
    for name, dtype, shape, literals, coding, *_ in index["tensors"]:
        numbers = all(type(n) is int and n >= 0 for n in (*shape, literals))
        known = coding in ("grid", "table", "sparse", "plain") and dtype in DTYPES
        if not (numbers and known and isinstance(name, str) and literals <= math.prod(shape)):
            raise ValueError("the description of a weight is not valid")
        total += math.prod(shape) * DTYPES[dtype].itemsize
    return total


def decode(packed: Coded) -> dict[str, Array]:
    """The index must have passed `unpacked_bytes`."""
    entries = packed.index["tensors"]
    lengths = [math.prod(entry[2]) for entry in entries if entry[4] != "plain"]
    pooled = {w: sum(e[3] for e in entries if DTYPES[e[1]].itemsize == w) for w in _WIDTHS}
    planes = [count for width, count in pooled.items() if count for _ in range(width)]
    streams = _streams(packed, [*lengths, *planes])
    symbols, rest = iter(streams), iter(streams[len(lengths) :])
    pools = {w: np.zeros(count, f"<u{w}") for w, count in pooled.items()}
    for width, pool in pools.items():
        for byte in range(width if len(pool) else 0):
            pool.view(np.uint8)[byte::width] = next(rest)
    tensors = {}
    for name, dtype, shape, count, coding, *arguments in entries:
        width = DTYPES[dtype].itemsize
        literals, pools[width] = pools[width][:count], pools[width][count:]
        bits = literals if coding == "plain" else _join(coding, arguments, next(symbols), literals)
        tensors[name] = bits.view(DTYPES[dtype]).reshape(shape)
    return tensors


def _streams(packed: Coded, lengths: Sequence[int]) -> list[Array]:
    tables = [base64.b64decode(text, validate=True) for text in packed.index["tables"]]
    pairs = list(zip(lengths, tables, strict=True))
    plain = [length for length, table in pairs if not table]
    if sum(plain) != len(packed.raw):
        raise ValueError("the uncoded weights have the wrong length")
    raw = iter(np.split(np.frombuffer(packed.raw, np.uint8), np.cumsum(plain, dtype=int)))
    coded = iter(rans.decode(packed.coded, [n for n, t in pairs if t], [t for t in tables if t]))
    return [next(coded if table else raw) for table in tables]


def _join(coding: str, arguments: Sequence[Any], symbols: Array, literals: Array) -> Array:
    if coding == "table":
        return literals[symbols]
    if coding == "sparse":
        bits = np.zeros(len(symbols), literals.dtype)
        bits[symbols != 0] = literals
        return bits
    values = (symbols ^ np.uint8(128)).view(np.int8).reshape(arguments[0])
    steps = np.broadcast_to(literals.view("<f4").reshape(arguments[1]), values.shape)
    return _bits(Integers(values, steps).floats())
