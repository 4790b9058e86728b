"""--max_drop is judged on validation samples. With no other budget, the size is searched too."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kerf.core.errors import KerfError
from kerf.core.report import DropReport
from kerf.evaluation.drop import Drop, drop_judge
from kerf.nets.net import Net
from kerf.nets.tree import Hook, hooked
from kerf.stages.chain import Chain, Compression
from kerf.utils.arrays import Array

_SIZES = 7
"""The drop of a quick plan is measured at this many sizes, with no refit and no training."""
_TRIES = 3
"""Each carries a plan out. The second usually ends the search."""
_FIRST_GAINS = (0.15, 0.4)
"""The refit, or with it fine-tuning, usually keeps a drop at a size that is this much smaller."""
_AIM, _ENOUGH = 0.9, 0.75
"""A try aims at the first share of --max_drop, and ends the search from the second on."""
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
    judge, execution = drop_judge(chain.job, budgets.relative_drop), chain.execution

    def under(hooks: Sequence[tuple[Any, Hook]], net: Net) -> Drop:
        with hooked(hooks), execution.console.timed("evaluate"):
            return Drop(*execution.devices.share(judge(net)))

    def judged(compression: Compression) -> Drop:
        compressed, rounds = compression.compressed, chain.deployment.target.integer_kernels
        drop = under(compressed.hooks() if rounds else (), compressed.net)
        execution.console.say(f"On the validation samples that loses {drop}.")
        return drop

    if searches:
        compression, tries = _smallest_within(
            chain, budgets.max_drop or 0.0, *_curve(chain, under), judged
        )
    else:
        tries = [judged(compression := chain.run()).figures()]
    compression.stages[0]["tries"] = tries
    return compression


def _curve(chain: Chain, judged: Callable[..., Drop]) -> tuple[Array, Array]:
    """Return some sizes, as logarithms of shares, and a bound on the drop that falls with them."""
    planner, devices, bounds = chain.first, chain.execution.devices, []
    least = max(float(planner.space.cost(planner.space.harshest)), _SMALLEST)
    places = devices.share(np.linspace(math.log(least), 0, _SIZES))
    for place in places:
        levels = chain.plan(planner, math.exp(place), quick=True)[0]
        planner.load(tuple(unit.levels.index(levels[unit.name]) for unit in planner.units))
        bounds.append(judged(planner.scoring_hooks(), planner.scorer.net).bound)
    return places, np.maximum.accumulate(bounds[::-1])[::-1]


def _smallest_within(
    chain: Chain,
    allowed: float,
    places: Array,
    bounds: Array,
    judged: Callable[[Compression], Drop],
) -> tuple[Compression, list[DropReport]]:
    """The refit and the training move the curve towards smaller sizes. Each try shows how far."""

    def place_of(bound: float) -> float:
        """The logarithm of the drop is close to linear in that of the size."""
        logarithms = np.log(np.clip([*bounds, bound], 1e-12, 1e12))
        return float(np.interp(-logarithms[-1], 1e-9 * places - logarithms[:-1], places))

    execution, gain, aim = chain.execution, _FIRST_GAINS[chain.steps > 0], place_of(_AIM * allowed)
    best, tries, low, high = None, list[DropReport](), float(places[0]), 0.0
    for number in range(_TRIES + 1):
        # If the last try fails too, only 8 bits are left, so it goes halfway there.
        share = 0.5 if number + 1 == _TRIES and best is None else 0.15 * bool(number)
        start, room = time.perf_counter(), share * (high - low)
        place = float(np.clip(aim - gain, low + room, high - room)) if number < _TRIES else 0.0
        found = chain.plan(chain.first, math.exp(place))
        latest = chain.fit(chain.prepare(*found, chain.steps, f"try{number}"))
        drop = judged(latest)
        tries.append({"share_of_8_bits": math.exp(place), **drop.figures()})
        passes, gain = drop.bound <= allowed, place_of(drop.bound) - place
        best, low, high = (latest, low, place) if passes else (best, place, high)
        spent = passes and drop.bound >= _ENOUGH * allowed
        if spent or (high - low < 0.05 and (best or not place)) or (best and number + 1 >= _TRIES):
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
