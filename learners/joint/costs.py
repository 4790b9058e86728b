"""A joint plan's bytes, time and RAM are set against their budgets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kerf.core.budgets import Budgets
from kerf.learners.channel_pruned.ram import Ram, together
from kerf.learners.joint.times import Time
from kerf.learners.sizes import FileSize, SizedPlan
from kerf.utils.arrays import Array

_NO_LIMIT = np.float64(1e15)
"""With no budget at all, plans are still ordered by their bytes."""


@dataclass(frozen=True)
class JointCosts:
    budgets: Budgets
    weights: FileSize
    time: Time | None
    ram: Ram | None
    widths: Sequence[int]
    places: Sequence[int]
    """These are the planned kernels' places among all of the model's."""

    def size(self, joint: SizedPlan) -> Array:
        """Return the file's bytes, with those of the slices that little RAM calls for."""
        if not (self.ram and self.budgets.max_ram):
            return self.weights(joint)
        slices = self.ram.slice_bytes(joint.counts, self.budgets.max_ram)[..., self.places]
        return self.weights(joint) + (slices * (np.array(self.widths)[joint.bits] < 8)).sum(axis=-1)

    def used(self, joint: SizedPlan) -> Array:
        """Return the share of the budgets that a plan uses. Of several, the tightest counts."""
        budgets, shares = self.budgets, []
        if self.time and budgets.keep_latency:
            shares.append(self.time(joint) / budgets.keep_latency)
        if self.ram and budgets.max_ram:
            shares.append(self.ram.share(joint.counts, budgets.max_ram))
        if budgets.max_bytes or not shares:
            shares.append(self.size(joint) / (budgets.max_bytes or _NO_LIMIT))
        return together(np.array(shares)) if self.ram else np.max(shares, axis=0)

    def correct(self, joint: SizedPlan, size: int | None, share: float | None, ram: int) -> bool:
        """Make the estimates exact for a plan's trial, and say whether it is within the budgets."""
        if size is not None:
            self.weights.fixed += size - float(self.size(joint))
        if share is not None and self.time:
            self.time.factor *= share / float(self.time(joint))
        if self.ram:
            self.ram.fixed += ram - float(self.ram(joint.counts))
        limits = (self.budgets.max_bytes, self.budgets.keep_latency, self.budgets.max_ram)
        pairs = zip((size, share, ram), limits, strict=True)
        return all(used is None or used <= (most or used) for used, most in pairs)
