"""--average_bits and --max_bytes become one space to search."""

from collections.abc import Callable, Sequence

import numpy as np

from kerf.core.budgets import Budgets
from kerf.core.errors import KerfError
from kerf.core.space import Space, Unit, additive_cost
from kerf.learners.sizes import FileSize, SizedPlan
from kerf.targets.base import Target
from kerf.targets.registry import ANY_WIDTH
from kerf.utils.arrays import Array

_DEFAULT_AVERAGE = 4.0


def check_budgets(budgets: Budgets, target: Target, codebooks: bool) -> None:
    """Refuse what the target's widths rule out. A size waits for a trial export."""
    average, most, narrowest = budgets.average_bits, budgets.max_bytes, target.widths[-1]
    if budgets.levels_given or target.entropy_coded or not (average or most):
        return
    if codebooks and not target.codebooks_pay:
        raise KerfError(
            f"The {target.name} file stores a codebook's weights at 8 bits each, whatever its "
            f"size. For a budget with non-uniform-quant, give --deploy {ANY_WIDTH}."
        )
    if average and average < narrowest:
        raise KerfError(
            f"--average_bits {average:g} is out of reach: the {target.name} file stores weights "
            f"at {' or '.join(map(str, sorted(target.widths)))} bits. Give {narrowest} or more, or "
            f"--deploy {ANY_WIDTH}."
        )


def out_of_reach(most: int, least: int, target: Target) -> KerfError:
    other = "" if target.name == ANY_WIDTH else f", or --deploy {ANY_WIDTH}"
    return KerfError(
        f"--max_bytes {most:,} is out of reach: at {target.widths[-1]} bits throughout, the "
        f"{target.name} file needs about {least:,}. Give that many{other}."
    )


def bit_space(
    units: Sequence[Unit],
    budgets: Budgets,
    target: Target,
    estimate: Callable[[], FileSize],
) -> Space:
    shares, most = [], budgets.max_bytes
    if average := budgets.average_bits or (None if most else _DEFAULT_AVERAGE):
        bits = [unit.parameters * np.array(unit.levels) for unit in units]
        shares.append(additive_cost(bits, 0, average * sum(unit.parameters for unit in units)))
    if most:
        size = estimate()
        if (least := int(np.ceil(size(SizedPlan(bits=-1))))) > most:
            raise out_of_reach(most, least, target)
        shares.append(lambda choices: size(SizedPlan(bits=choices)) / most)

    def worst(choices: Array) -> Array:
        return np.max([share(choices) for share in shares], axis=0)

    gentlest = float(worst(np.zeros(len(units), int)))
    return Space(units, lambda choices: worst(choices) / gentlest, 1 / gentlest)
