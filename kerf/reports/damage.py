"""The damage by layer is a table, and the rule that would undo the most of it."""

import json
import math
from collections.abc import Sequence

from kerf.core.report import LayerDamage

NOTE = (
    "A layer includes the steps without kernels after it. Its signal-to-noise ratio counts all the "
    "error so far. Its share is an estimate of how much of the outputs' error enters there, and "
    "'weights' is the part of that which float activations would leave. Each is timed alone."
)
_MOST_LAYERS, _ENOUGH = 5, 0.8
"""A rule names at most this many layers, and no more than have this much of what it could undo."""


def damage_rows(layers: Sequence[LayerDamage]) -> list[list[str]]:
    def cell(value: float | None, form: str) -> str:
        return "-" if value is None or not math.isfinite(value) else format(value, form)

    return [["layer", "bits", "SNR, dB", "share of error", "weights", "bytes", "time, ms"]] + [
        [
            x["name"],
            cell(x["bits"], "d"),
            cell(x["snr_db"], ".1f"),
            *(cell(max(share, 0), ".1%") for share in (x["share"], x["of_weights"])),
            cell(x["bytes"], ","),
            cell(x["milliseconds"], ".3f"),
        ]
        for x in layers
    ]


def best_rule(layers: Sequence[LayerDamage]) -> str:
    """Return a sentence that ends with the rule, as --rules takes it."""
    kernels = [each for each in layers if each["bits"]]
    gains = {
        '"float_activations": true': {x["name"]: x["share"] - x["of_weights"] for x in kernels},
        '"min_bits": 8': {x["name"]: x["of_weights"] for x in kernels if (x["bits"] or 8) < 8},
        '"skip": true': {x["name"]: x["of_weights"] for x in kernels if (x["bits"] or 8) >= 8},
    }
    options = []
    for action, gain in gains.items():
        names, total = list[str](), 0.0
        for name in sorted(gain, key=gain.__getitem__, reverse=True)[:_MOST_LAYERS]:
            if total < _ENOUGH * sum(gain.values()):
                names, total = [*names, name], total + gain[name]
        options.append((total, names, action))
    total, names, action = max(options)
    if not names or min(x["snr_db"] or 0 for x in kernels) > 80:
        return "No layer has an error that a rule would undo."
    return (
        f"The rule that would help most is for an estimated {total:.0%} of the error: "
        f'[{{"layers": {json.dumps(names, ensure_ascii=False)}, {action}}}]'
    )
