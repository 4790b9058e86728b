"""A least-recently-used cache of arrays, bounded in bytes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from kerf.utils.arrays import Array


class ArrayCache:
    def __init__(self, max_bytes: int = 512_000_000) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[Hashable, Array] = OrderedDict()

    def get(self, key: Hashable, compute: Callable[[], Array]) -> Array:
        if key in self._entries:
            self._entries.move_to_end(key)
            return self._entries[key]
        value = self._entries[key] = compute()
        self._bytes += value.nbytes
        while self._bytes > self._max_bytes and len(self._entries) > 1:
            self._bytes -= self._entries.popitem(last=False)[1].nbytes
        return value
