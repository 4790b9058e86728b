"""These functions order a graph's ops and place its tensors so that it needs the least RAM."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kerf.utils.arrays import generator

_BEAM = 48
"""A graph with more ways than this to be part done gets a good order, and not surely the best."""
_ORDERING_WORK = 4_000_000
"""These tests of whether an op is ready take a second, so a long graph gets a narrower beam."""
_PLACING_WORK = 400_000
"""These comparisons of two buffers take about a tenth of a second."""


class Op(NamedTuple):
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    in_place: bool = False
    """It may write over an input of its output's size that no later op reads."""
    scratch: int = 0


class Buffer(NamedTuple):
    tensors: tuple[int, ...]
    """These follow one another in the same bytes. An op's scratch has none."""
    size: int
    first: int
    last: int


@dataclass(frozen=True)
class Dataflow:
    ops: Sequence[Op]
    """Each comes after those that it reads from."""
    sizes: Mapping[int, int]
    """These are the bytes of the tensors that take RAM. The ops name no others."""
    outputs: Collection[int]

    def reordered(self, order: Sequence[int]) -> "Dataflow":
        return Dataflow([self.ops[index] for index in order], self.sizes, self.outputs)

    def buffers(self) -> list[Buffer]:
        """Return each stretch of memory with the first and the last op that need it."""
        last = {t: step for step, op in enumerate(self.ops) for t in (*op.outputs, *op.inputs)}
        last |= dict.fromkeys(self.outputs, len(self.ops))
        made = {tensor for op in self.ops for tensor in op.outputs}
        held = {
            t: Buffer((t,), n, 0, last.get(t, 0)) for t, n in self.sizes.items() if t not in made
        }
        scratch = []
        for step, op in enumerate(self.ops):
            dying = [t for t in op.inputs if last[t] == step]
            for tensor in op.outputs:
                held[tensor] = Buffer((tensor,), self.sizes[tensor], step, last[tensor])
            if (reused := self._reused(op, dying)) is not None:
                old, (tensor,) = held.pop(reused), op.outputs
                held[tensor] = old._replace(tensors=(*old.tensors, tensor), last=last[tensor])
            scratch += [Buffer((), op.scratch, step, step)] if op.scratch else []
        return [*held.values(), *scratch]

    def live_bytes(self) -> list[int]:
        """Return what each op needs while it runs, with all that waits for later ones."""
        totals = [0] * (len(self.ops) + 1)
        for buffer in self.buffers():
            for step in range(buffer.first, buffer.last + 1):
                totals[step] += buffer.size
        return totals[:-1] or totals

    def best_order(self) -> list[int]:
        """Return the order with the lowest peak, by dynamic programming over the sets of ops done.

        The method is that of Liberis and Lane (2019). Of equal orders, the given one wins.
        """
        if not (beam := min(_ORDERING_WORK // max(len(self.ops), 1) ** 2, _BEAM)):
            return list(range(len(self.ops)))
        makers = {tensor: 1 << i for i, op in enumerate(self.ops) for tensor in op.outputs}
        before = [sum({makers.get(tensor, 0) for tensor in op.inputs}) for op in self.ops]
        readers = dict.fromkeys(self.sizes, 0) | dict.fromkeys(self.outputs, 1 << len(self.ops))
        for index, op in enumerate(self.ops):
            readers |= {tensor: readers[tensor] | 1 << index for tensor in op.inputs}
        start = sum(size for tensor, size in self.sizes.items() if tensor not in makers)
        states: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, start, ())}
        for _ in self.ops:
            following: dict[int, tuple[int, int, tuple[int, ...]]] = {}
            for done, (peak, live, order) in states.items():
                for index, op in enumerate(self.ops):
                    if done >> index & 1 or before[index] & ~done:
                        continue
                    now = done | 1 << index
                    dying = [t for t in {*op.inputs, *op.outputs} if not readers[t] & ~now]
                    added = sum(self.sizes[tensor] for tensor in op.outputs)
                    needed = live + op.scratch + (added if self._reused(op, dying) is None else 0)
                    left = live + added - sum(self.sizes[tensor] for tensor in dying)
                    state = (max(peak, needed), left, (*order, index))
                    following[now] = min(state, following.get(now, state))
            states = dict(sorted(following.items(), key=lambda item: item[1])[:beam])
        ((peak, _, order),) = states.values()
        return list(order if peak < max(self.live_bytes()) else range(len(self.ops)))

    def _reused(self, op: Op, dying: Collection[int]) -> int | None:
        if not op.in_place or len(op.outputs) != 1:
            return None
        fitting = (t for t in op.inputs if self.sizes[t] == self.sizes[op.outputs[0]])
        return next((tensor for tensor in fitting if tensor in dying), None)

    def offsets(self) -> dict[int, int]:
        """Return each tensor's place. Buffers go to the lowest gap, in the best of some orders."""
        buffers, least = self.buffers(), max(self.live_bytes())
        tries = []
        for attempt in range(min(max(_PLACING_WORK // len(buffers) ** 2, 2), 400)):
            noise = generator(0, "placing", attempt).normal(0, min(attempt / 20, 2), len(buffers))
            keys = [-buffer.size * 2**shift for buffer, shift in zip(buffers, noise, strict=True)]
            placed = _first_fit(
                [buffers[i] for i in sorted(range(len(keys)), key=keys.__getitem__)]
            )
            tries.append((max(offset + buffer.size for offset, buffer in placed), attempt, placed))
            if tries[-1][0] <= least:
                break
        return {tensor: offset for offset, buffer in min(tries)[2] for tensor in buffer.tensors}


def _first_fit(buffers: Sequence[Buffer]) -> list[tuple[int, Buffer]]:
    placed: list[tuple[int, Buffer]] = []
    for new in buffers:
        offset = 0
        for start, old in sorted(
            p for p in placed if p[1].first <= new.last and new.first <= p[1].last
        ):
            if offset + new.size <= start:
                break
            offset = max(offset, start + old.size)
        placed.append((offset, new))
    return placed
