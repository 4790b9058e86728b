"""--average_bits and --max_bytes as one space to search."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kerf.config.settings import Settings
from kerf.core.errors import KerfError
from kerf.core.space import Space, Unit, additive_cost
from kerf.utils.arrays import Array

WIDTHS = {"litert": (8, 4), "serving": (8, 4), "packed": (8, 7, 6, 5, 4, 3, 2)}
_DEFAULT_AVERAGE = 4.0


class Budgets:
    def __init__(
        self, settings: Settings, codebooks: bool, weights: int, levels_given: bool
    ) -> None:
        self.file = settings.deploy or "packed"
        self.widths = WIDTHS[self.file]
        self.max_bytes = settings.max_bytes
        self._average = settings.average_bits or (None if self.max_bytes else _DEFAULT_AVERAGE)
        if levels_given or not (settings.average_bits or settings.max_bytes):
            return
        if codebooks and self.file != "packed":
            raise KerfError(
                f"The {self.file} file stores a codebook's weights at 8 bits each, whatever its "
                "size. For a budget with non-uniform-quant, give --deploy packed."
            )
        if self._average and self._average < self.widths[-1]:
            raise KerfError(
                f"--average_bits {self._average:g} is out of reach: the {self.file} file stores "
                f"weights at 4 or 8 bits. Give 4 or more, or --deploy packed."
            )
        # The packed file's size depends on the weights' values, so only `space` can check it.
        if self.max_bytes and self.file != "packed" and self.max_bytes < weights / 2:
            raise KerfError(
                f"--max_bytes {self.max_bytes:,} is out of reach: at 4 bits the weights alone take "
                f"{weights // 2:,} in the {self.file} file. Give more, or --deploy packed."
            )

    def space(self, units: Sequence[Unit], prices: Callable[[], tuple[list[Array], int]]) -> Space:
        """`prices` gives each unit's bytes at each level, and those of the rest of the file."""
        shares = []
        if self._average:
            bits = [unit.parameters * np.array(unit.levels) for unit in units]
            weights = sum(unit.parameters for unit in units)
            shares.append(additive_cost(bits, 0, self._average * weights))
        if self.max_bytes:
            costs, fixed = prices()
            least = int(np.ceil(fixed + sum(cost[-1] for cost in costs)))
            if least > self.max_bytes:
                other = "" if self.file == "packed" else ", or --deploy packed"
                raise KerfError(
                    f"--max_bytes {self.max_bytes:,} is out of reach: at {self.widths[-1]} bits "
                    f"throughout, the {self.file} file needs about {least:,}. Give that "
                    f"many{other}."
                )
            shares.append(additive_cost(costs, fixed, self.max_bytes))

        def worst(choices: Array) -> Array:
            return np.max([share(choices) for share in shares], axis=0)

        gentlest = float(worst(np.zeros(len(units), int)))
        return Space(units, lambda choices: worst(choices) / gentlest, 1 / gentlest)


def figures(
    settings: Settings, sizes: Mapping[str, int], bits: Mapping[str, int]
) -> dict[str, Any]:
    """For the report. The written file supplies the figure for --max_bytes."""
    weights = sum(sizes[name] for name in bits)
    average = sum(sizes[name] * width for name, width in bits.items()) / max(weights, 1)
    budgets = {}
    if budget := settings.average_bits:
        gap = budget - average
        budgets["average_bits"] = {
            "budget": budget,
            "reached": average,
            "gap": gap,
            "estimate": False,
        }
    return {"average_bits": average, "budgets": budgets}
