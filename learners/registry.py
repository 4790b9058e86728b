"""The learners by name. This file loads no TensorFlow, so a mistake is reported at once."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from kerf.config.settings import CHANNELS, QUANTIZATION, SPARSE, Settings
from kerf.core.errors import KerfError
from kerf.core.user_code import is_function
from kerf.utils.text import suggestion

_REASONS = (
    "removing channels refits every weight, which would undo zeros and rounding",
    "pruning refits the weights that stay, which would undo their rounding",
)
LAST = len(_REASONS)
ENTRY_POINTS = "kerf.learners"


@dataclass(frozen=True)
class Entry:
    location: str
    """module:Class"""
    budgets: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """The settings that a plan must carry for its levels to give the same result."""
    groups: tuple[str, ...] = ()
    """The groups of the settings that serve this learner."""
    place: int | None = LAST
    """In a chain. None for a learner that stands alone."""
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
AUTO = "auto"
LEARNERS = {
    AUTO: Entry(
        "kerf.learners.joint.learner:Auto",
        budgets=("max_bytes", "keep_latency", "max_drop"),
        groups=(CHANNELS, QUANTIZATION),
        place=None,
    ),
    "weight-sparse": Entry(
        "kerf.learners.weight_sparse.learner:WeightSparse",
        budgets=("sparsity",),
        options=("sparsity_pattern", "sparsity_schedule"),
        groups=(SPARSE,),
        place=1,
    ),
    "channel-pruned": Entry(
        "kerf.learners.channel_pruned.learner:ChannelPruned",
        budgets=("keep_flops", "keep_params", "keep_latency"),
        options=("channel_criterion",),
        groups=(CHANNELS,),
        place=0,
    ),
    "uniform-quant": Entry(
        "kerf.learners.quantization.learner:UniformQuant",
        budgets=("weight_bits",),
        options=("activation_bits", "granularity", "bucket_size"),
        groups=(QUANTIZATION,),
        fixed="weight_bits",
    ),
    "mixed-quant": Entry(
        "kerf.learners.quantization.learner:UniformQuant",
        budgets=("average_bits", "max_bytes"),
        options=("activation_bits", "granularity", "bucket_size"),
        groups=(QUANTIZATION,),
    ),
    "non-uniform-quant": Entry(
        "kerf.learners.quantization.learner:NonUniformQuant",
        budgets=("weight_bits", "average_bits", "max_bytes"),
        options=("activation_bits",),
        groups=(QUANTIZATION,),
        fixed="weight_bits",
    ),
    "full-prec": Entry(
        "kerf.learners.full_prec:FullPrecision", place=None, searches=False, fine_tunes=False
    ),
}
PLUGGED = Entry("kerf.learners.plugin:Plugged", budgets=("keep_cost",))


def installed() -> dict[str, str]:
    """The plug-ins that packages declare: module:Class, by name."""
    return {point.name: point.value for point in metadata.entry_points(group=ENTRY_POINTS)}


def find_learner(name: str) -> Entry:
    if name in LEARNERS:
        return LEARNERS[name]
    if is_function(name) or name in installed():
        return PLUGGED
    names = [*LEARNERS, *installed()]
    raise KerfError(
        f"--learner is one of {', '.join(names)}, a chain of them, or module:Class; got "
        f"{name!r}.{suggestion(name, names)}"
    )


def find_chain(text: str) -> dict[str, Entry]:
    """The learners of a comma-separated chain, in order. Raises if the order makes no sense."""
    names = text.split(",")
    chain = {name: find_learner(name) for name in names}
    if len(names) > 1:
        _check_order(names, [chain[name].place for name in names])
    return chain


def _check_order(names: Sequence[str], given: Sequence[int | None]) -> None:
    if None in given:
        raise KerfError(f"{names[given.index(None)]} can't be part of a chain. Give it alone.")
    places = [place or 0 for place in given]
    right = [name for _, name in sorted(dict(zip(places, names, strict=True)).items())]
    for index, place in enumerate(places):
        if place in places[:index]:
            earlier = names[places.index(place)]
            raise KerfError(
                f"{names[index]} would undo what {earlier} has done. Keep one of them, as in "
                f"--learner {','.join(right)}."
            )
    for index, place in enumerate(places):
        if place < max(places[: index + 1]):
            raise KerfError(
                f"{names[index]} must come earlier: {_REASONS[place]}. Give --learner "
                f"{','.join(right)}."
            )
