"""The learners by name. This file loads no TensorFlow, so a mistake is reported at once."""

import importlib
from dataclasses import dataclass
from typing import Any

from kerf.core.errors import KerfError
from kerf.utils.text import suggestion


@dataclass(frozen=True)
class Entry:
    location: str
    """module:Class"""
    budgets: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """The settings that a plan must carry for its levels to give the same result."""
    searches: bool = True

    def load(self) -> Any:
        module, name = self.location.split(":")
        return getattr(importlib.import_module(module), name)


DEFAULT = "weight-sparse"
LEARNERS = {
    "weight-sparse": Entry(
        "kerf.learners.weight_sparse.learner:WeightSparse",
        budgets=("sparsity",),
        options=("sparsity_pattern", "sparsity_schedule"),
    ),
    "channel-pruned": Entry(
        "kerf.learners.channel_pruned.learner:ChannelPruned",
        budgets=("keep_flops", "keep_params", "keep_latency"),
        options=("channel_criterion",),
    ),
    "full-prec": Entry("kerf.learners.full_prec:FullPrecision", searches=False),
}


def find_learner(name: str) -> Entry:
    if name not in LEARNERS:
        raise KerfError(
            f"--learner is one of {', '.join(LEARNERS)}; got {name!r}.{suggestion(name, LEARNERS)}"
        )
    return LEARNERS[name]
