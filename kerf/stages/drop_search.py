"""--max_drop is judged on validation samples. With no other budget, the size is searched too."""

import math
import time

import numpy as np

from kerf.core.budgets import Budgets
from kerf.core.errors import KerfError
from kerf.core.report import DropReport
from kerf.evaluation.drop import Drop, judge_drop
from kerf.nets.tree import hooked
from kerf.stages.chain import Chain, Compression

_TRIES = 4
"""Each is a whole run. Four narrow the size to about a fifth."""
_SMALLEST = 1 / 16
"""The harshest try has this share of the 8-bit file, which is half a bit a weight."""
_FEWEST = 5
"""Fewer validation samples say nothing of how far their drop may be from the true one."""


def run_within_drop(chain: Chain) -> Compression:
    budgets = chain.first.budgets  # A search at another size replaces the planner's own.
    validation = chain.job.data.validation
    searches = not (budgets.max_bytes or budgets.max_ram or budgets.keep_latency)
    if searches and len(validation) < _FEWEST:
        raise KerfError(
            f"--max_drop is judged on the validation samples, and needs at least {_FEWEST}; got "
            f"{len(validation)}. Give a larger x_val, or a budget such as --max_bytes."
        )
    if validation.from_training:
        chain.execution.console.warn(
            "The validation samples were cut from x_train, which the model may have learned, so "
            "they may misjudge a drop, and --max_drop takes the more cautious of its estimates. "
            "Give x_val for a direct measure."
        )
    if searches:
        compression, tries = _smallest_within(chain, budgets)
    else:
        tries = [_judged(chain, compression := chain.run(), budgets).figures()]
    compression.stages[0]["tries"] = tries
    return compression


def _judged(chain: Chain, compression: Compression, budgets: Budgets) -> Drop:
    compressed, execution = compression.compressed, chain.execution
    hooks = compressed.hooks() if chain.deployment.target.integer_kernels else ()
    with hooked(hooks), execution.console.timed("evaluate"):
        drop = judge_drop(chain.job, compressed.net, budgets.relative_drop)
        drop = Drop(*execution.devices.share(drop))
    execution.console.say(f"On the validation samples that loses {drop}.")
    return drop


def _smallest_within(chain: Chain, budgets: Budgets) -> tuple[Compression, list[DropReport]]:
    """Narrow a bracket of sizes. Each try is a whole run, since only fine-tuning tells."""
    execution, space, allowed = chain.execution, chain.first.space, budgets.max_drop or 0.0
    low, high = math.log(max(float(space.cost(space.harshest)), _SMALLEST)), 0.0
    seen: list[tuple[float, float]] = []
    best, tries, rollouts = None, list[DropReport](), chain.rollouts(chain.job) // 2
    for number in range(_TRIES + 1):
        start = time.perf_counter()
        place = _next_place(low, high, seen, allowed) if number < _TRIES else 0.0
        found = chain.plan(chain.first, execution.devices.share(math.exp(place)), rollouts)
        latest = chain.fit(chain.prepare(*found, chain.steps, f"try{number}"))
        drop = _judged(chain, latest, budgets)
        seen.append((place, drop.bound))
        tries.append({"share_of_8_bits": math.exp(place), **drop.figures()})
        if drop.bound <= allowed:
            best, high = latest, place
        else:
            low = place
        if (high - low < 0.05 and (best or not place)) or (best and number + 1 >= _TRIES):
            break
        if execution.must_stop(time.perf_counter() - start):
            execution.clock.shorten("search")
            break
    if best is None:
        execution.console.warn(
            f"No size was shown to be within --max_drop {allowed:g} on "
            f"{len(chain.job.data.validation):,} validation samples, so the largest that was "
            f"tried is kept. It loses {drop}. A larger x_val narrows that margin."
        )
    return best or latest, tries


def _next_place(low: float, high: float, seen: list[tuple[float, float]], allowed: float) -> float:
    """Interpolate, since the logarithm of the drop is close to linear in that of the size."""
    ends = [bound for place, bound in sorted(seen) if place in (low, high)]
    share = 0.5
    if len(ends) == 2 and min(*ends, allowed) > 0 and math.isfinite(ends[0]):
        share = math.log(ends[0] / allowed) / math.log(ends[0] / ends[1]) + 0.05
    return low + (high - low) * float(np.clip(share, 0.25, 0.75))
