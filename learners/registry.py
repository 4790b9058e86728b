"""The learners by name. This file loads no TensorFlow, so a mistake is reported at once."""

import importlib
from dataclasses import dataclass
from typing import Any

from kerf.core.errors import KerfError
from kerf.core.settings import CHANNELS, QUANTIZATION, SPARSE, Settings
from kerf.utils.text import suggestion


@dataclass(frozen=True)
class Entry:
    location: str
    """module:Class"""
    budgets: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """The settings that a plan must carry for its levels to give the same result."""
    group: str = ""
    """The group of the settings that serve this learner."""
    searches: bool = True
    fixed: str = ""
    """A setting that gives every unit one level. With it, only another budget starts a search."""
    fine_tunes: bool = True
    """Whether it does so unasked."""

    def searching(self, settings: Settings) -> bool:
        if not self.fixed:
            return self.searches
        return any(getattr(settings, name) for name in self.budgets if name != self.fixed)

    def load(self) -> Any:
        module, name = self.location.split(":")
        return getattr(importlib.import_module(module), name)


DEFAULT = "weight-sparse"
LEARNERS = {
    "weight-sparse": Entry(
        "kerf.learners.weight_sparse.learner:WeightSparse",
        budgets=("sparsity",),
        options=("sparsity_pattern", "sparsity_schedule"),
        group=SPARSE,
    ),
    "channel-pruned": Entry(
        "kerf.learners.channel_pruned.learner:ChannelPruned",
        budgets=("keep_flops", "keep_params", "keep_latency"),
        options=("channel_criterion",),
        group=CHANNELS,
    ),
    "uniform-quant": Entry(
        "kerf.learners.quantization.learner:UniformQuant",
        budgets=("weight_bits",),
        options=("activation_bits", "granularity", "bucket_size"),
        group=QUANTIZATION,
        fixed="weight_bits",
    ),
    "mixed-quant": Entry(
        "kerf.learners.quantization.learner:UniformQuant",
        budgets=("average_bits", "max_bytes"),
        options=("activation_bits", "granularity", "bucket_size"),
        group=QUANTIZATION,
    ),
    "non-uniform-quant": Entry(
        "kerf.learners.quantization.learner:NonUniformQuant",
        budgets=("weight_bits", "average_bits", "max_bytes"),
        options=("activation_bits",),
        group=QUANTIZATION,
        fixed="weight_bits",
    ),
    "full-prec": Entry("kerf.learners.full_prec:FullPrecision", searches=False, fine_tunes=False),
}


def find_learner(name: str) -> Entry:
    if name not in LEARNERS:
        raise KerfError(
            f"--learner is one of {', '.join(LEARNERS)}; got {name!r}.{suggestion(name, LEARNERS)}"
        )
    return LEARNERS[name]
