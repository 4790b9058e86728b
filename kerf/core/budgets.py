"""Budgets are the limits that a user sets on the result."""

import math
from dataclasses import dataclass

from kerf.core.errors import KerfError
from kerf.core.report import BudgetReport


@dataclass(frozen=True)
class Budgets:
    """These are the flags of the same names. A learner gets only those that it takes."""

    sparsity: float | None = None
    keep_flops: float | None = None
    keep_params: float | None = None
    keep_latency: float | None = None
    keep_cost: float | None = None
    weight_bits: int | None = None
    average_bits: float | None = None
    max_bytes: int | None = None
    max_ram: int | None = None
    max_drop: float | None = None
    relative_drop: bool = False
    levels_given: bool = False
    """A plan sets every level, so no default budget applies."""


def require_reachable(flag: str, budget: float, least: float, when: str) -> None:
    """Refuse a share that is below the least that a learner can reach."""
    if least > budget + 1e-12:
        raise KerfError(
            f"--{flag} {budget:g} is out of reach: {when}, the least that is possible is "
            f"{math.ceil(least * 1e3) / 1e3:g}."
        )


def require_room(flag: str, most: int | None, least: int, when: str) -> None:
    """Refuse a number of bytes that is below the least that a learner can reach."""
    if most and least > most:
        raise KerfError(
            f"--{flag} {most:,} is out of reach: {when}, the model needs about {least:,}, and a "
            "useful one needs more."
        )


def budget_report(budget: float, reached: float, estimate: bool = False) -> BudgetReport:
    return {"budget": budget, "reached": reached, "gap": budget - reached, "estimate": estimate}
