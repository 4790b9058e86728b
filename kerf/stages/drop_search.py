"""`--learner auto`: a joint search, and for --max_drop alone, a search for the budget too."""

import math
import time
from dataclasses import replace

import numpy as np

from kerf.evaluation.drop import Drop, judge_drop
from kerf.learners.joint.learner import Auto
from kerf.run.report import describe_stage
from kerf.stages.chain import Chain, Compression

_TRIES = 4
_SMALLEST = 1 / 16
"""The harshest budget that --max_drop tries, as a share of the 8-bit file."""


def run_auto(chain: Chain) -> Compression:
    job, settings = chain.job, chain.job.settings
    _ = _auto(chain).statistics  # All workers calibrate together.
    if settings.max_drop is not None and job.data.validation.from_training:
        job.console.warn(
            "The validation samples were cut from x_train, which the model may have learned, so "
            "--max_drop leans on agreement with the original where it can. Give x_val for a "
            "direct measure."
        )
    if settings.max_bytes or settings.keep_latency:
        made, drop = _attempt(chain, None, 0)
        tries = [drop.figures()] if drop else []
    else:
        made, tries = _smallest_within_drop(chain, float(settings.max_drop or 0))
    made.stages[0]["tries"] = tries
    return made


def _auto(chain: Chain) -> Auto:
    assert isinstance(chain.first, Auto)
    return chain.first


def _attempt(chain: Chain, budget: float | None, number: int) -> tuple[Compression, Drop | None]:
    job = chain.job
    rollouts = None if budget is None else job.rollouts // 2
    levels, trials = chain.search(chain.first, budget, rollouts)
    made = chain.realise(levels, job.finetune_steps, f"try{number}")
    entry = describe_stage(chain.first, levels, trials)
    entry["units"] = []  # The stages that follow list them.
    made = replace(made, stages=[entry, *made.stages])
    if job.settings.max_drop is None:
        return made, None
    drop = Drop(*job.devices.share(judge_drop(job, made.compressed)))
    job.console.say(f"On the validation samples that loses {drop}.")
    return made, drop


def _smallest_within_drop(
    chain: Chain, allowed: float
) -> tuple[Compression, list[dict[str, object]]]:
    """Narrows a bracket of sizes. Each try is a whole run, since only fine-tuning tells."""
    job, space = chain.job, _auto(chain).space
    low, high = math.log(max(float(space.cost(space.harshest)), _SMALLEST)), 0.0
    seen: list[tuple[float, float]] = []
    best, tries = None, []
    for number in range(_TRIES + 1):
        start = time.perf_counter()
        place = _next_place(low, high, seen, allowed) if number < _TRIES else 0.0
        made, drop = _attempt(chain, job.devices.share(math.exp(place)), number)
        assert drop is not None
        seen.append((place, drop.bound))
        tries.append({"share_of_8_bits": math.exp(place), **drop.figures()})
        if drop.bound <= allowed:
            best, high = made, place
        else:
            low = place
        if (high - low < 0.05 and (best or not place)) or (best and number + 1 >= _TRIES):
            break
        late = job.clock.interrupted or job.clock.left() < time.perf_counter() - start
        if job.devices.share(late):
            job.clock.shorten("search")
            break
    return best or made, tries


def _next_place(low: float, high: float, seen: list[tuple[float, float]], allowed: float) -> float:
    """The logarithm of the drop is close to linear in that of the size."""
    ends = [bound for place, bound in sorted(seen) if place in (low, high)]
    share = 0.5
    if len(ends) == 2 and min(*ends, allowed) > 0 and math.isfinite(ends[0]):
        share = math.log(ends[0] / allowed) / math.log(ends[0] / ends[1]) + 0.05
    return low + (high - low) * float(np.clip(share, 0.25, 0.75))
