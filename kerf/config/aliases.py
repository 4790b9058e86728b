"""Kerf also takes PocketFlow's names for learners and budgets."""

from collections.abc import Mapping
from typing import Any

from kerf.core.errors import KerfError

LEARNERS = {
    "channel": "channel-pruned",
    "uniform": "uniform-quant",
    "non-uniform": "non-uniform-quant",
}
FLAGS = {
    "ws_prune_ratio": "sparsity",
    "cp_preserve_ratio": "keep_flops",
    "uql_weight_bits": "weight_bits",
    "uql_equivalent_bits": "average_bits",
    "nuql_weight_bits": "weight_bits",
}


def named_in(given: Mapping[str, Any]) -> frozenset[str]:
    """Return the settings that these keywords give a value, be it the default one."""
    return frozenset(FLAGS.get(name, name) for name, value in given.items() if value is not None)


def translated(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings under Kerf's names."""
    values = {name: value for name, value in given.items() if name not in FLAGS}
    aliased = {name: value for name, value in given.items() if name in FLAGS and value is not None}
    # In PocketFlow this budget makes `uniform` search, and the one width then has no effect.
    searches = "uql_equivalent_bits" in aliased
    if searches:
        aliased.pop("uql_weight_bits", None)
    for alias, value in aliased.items():
        name = FLAGS[alias]
        if values.get(name) is not None and str(values[name]) != str(value):
            raise KerfError(
                f"--{alias} is another name for --{name}, and they have two values: {value} and "
                f"{values[name]}. Give one."
            )
        values[name] = value
    if isinstance(learner := values.get("learner"), list | tuple):
        learner = ",".join(map(str, learner))
    if isinstance(learner, str) and learner.strip():
        known = LEARNERS | ({"uniform": "mixed-quant"} if searches else {})
        names = (name.strip() for name in learner.split(",") if name.strip())
        values["learner"] = ",".join(known.get(name, name) for name in names)
    return values
