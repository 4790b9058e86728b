"""A search's most promising plans are carried out, and validation samples choose between them."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kerf.core.space import Choice
from kerf.learners.base import Levels, Planner
from kerf.recovery.compressed import Compressed
from kerf.recovery.fine_tuning import damage
from kerf.refit.calibration import solving_work

_MOST, _ROLLOUTS_EACH = 5, 16
_KERNEL_WORK = 1.5e10
"""The refit of even the smallest kernel takes as long as this many FLOPs."""


class Finalists(NamedTuple):
    best: Choice
    refitted: Compressed | None
    """This is what the best one's plan gave, if there was another to compare it with."""
    divergences: dict[Choice, float]


def affordable_finalists(planner: Planner, choice: Choice, rollouts: int) -> int:
    """Return how many plans like this one a minute pays for. Two may take four times as long."""
    job, stages = planner.job, len(planner.stages(planner.levels_of(choice)))
    work = 6 * job.profile.flops * len(job.refit_samples) + 8 * solving_work(job)
    count = job.flops_in(60) / (stages * (work + _KERNEL_WORK * len(job.kernels)))
    return min(max(int(count), 1 + (count > 0.5)), 1 + rollouts // _ROLLOUTS_EACH, _MOST)


def compared(
    planner: Planner,
    choices: Sequence[Choice],
    most: int,
    deadline: float,
    carry_out: Callable[[Levels, str], Compressed],
) -> Finalists:
    """`carry_out` takes a plan, and the name of a section of the checkpoint for it."""
    execution, plans = planner.execution, dict[Choice, Levels]()
    for choice in choices:
        if len(plans) == most:
            break
        if (levels := planner.within_rules(planner.levels_of(choice))) not in plans.values():
            plans[choice] = levels
    best, kept, found = choices[0], None, dict[Choice, float]()
    for number, (choice, levels) in enumerate(plans.items() if len(plans) > 1 else ()):
        if execution.devices.share(execution.clock.interrupted or time.perf_counter() > deadline):
            execution.clock.shorten("search")
            break
        refitted = carry_out(levels, f"finalist{number}")
        divergence = execution.devices.share(damage(planner.job, refitted))
        if divergence < min(found.values(), default=math.inf):
            best, kept = choice, refitted
        found |= {choice: divergence} if math.isfinite(divergence) else {}
    return Finalists(best, kept, found)
