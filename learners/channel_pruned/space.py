"""The user's budgets become one space to search, and the plan that wins is adjusted to them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kerf.core.budgets import Budgets, budget_report, require_reachable
from kerf.core.quantized import FLOAT_BITS
from kerf.core.report import BudgetReport
from kerf.core.space import Choice, Space, Unit
from kerf.evaluation.job import Job
from kerf.learners.channel_pruned import costs
from kerf.learners.channel_pruned.files import FileCosts
from kerf.learners.channel_pruned.ram import together
from kerf.nets.channels.coupling import Coupling
from kerf.rl_agents.rl_helper import RLHelper
from kerf.targets.deployment import Deployment
from kerf.utils.arrays import Array, padded

_DEFAULT_FLOPS = 0.5
_REAL_SAVING = 0.85
"""The search must find this share of its saving in whole tiles, since only those save time."""
_WIDE_GAP = 0.03
"""A plan that leaves more of the budget unspent is worth trying trades between groups for."""
_CONFIRMATIONS = 4
"""Each takes an export and a second of timing, and timings are too noisy to refine further."""
_TIMING_NOISE = 1.02


class ChannelSpace:
    def __init__(
        self,
        job: Job,
        coupling: Coupling,
        units: Sequence[Unit],
        budgets: Budgets,
        deployment: Deployment,
        prefers_tiles: bool,
    ) -> None:
        given = {name: getattr(budgets, f"keep_{name}") for name in ("flops", "params", "latency")}
        self._asked: dict[str, float] = {n: v for n, v in given.items() if v is not None}
        for_file = (budgets.max_bytes or budgets.max_ram) and not budgets.levels_given
        if not (self._asked or for_file or budgets.levels_given):
            self._asked = {"flops": _DEFAULT_FLOPS}
        self._units, self._table = units, padded([unit.levels for unit in units])
        self._shares: dict[str, costs.Share] = {
            "flops": costs.flops(job, coupling),
            "params": costs.parameters(job, coupling),
            "tiles": costs.tiled_flops(job, coupling),
        }
        if "latency" in self._asked:
            self._shares["latency"] = costs.Timings(job, coupling, deployment, FLOAT_BITS).share
        for name, budget in self._asked.items():
            when = "with every group of channels at its narrowest"
            require_reachable(f"keep_{name}", budget, self._least(name), when)
        ends = (self._table[:, 0], self._table[:, -1])
        self._file = FileCosts(job, coupling, deployment, budgets, ends) if for_file else None
        self._slack = 1.0 if deployment.target.simulated else _TIMING_NOISE
        searched = dict(self._asked)
        if "flops" in searched and "latency" not in searched and prefers_tiles:
            goal = 1 - _REAL_SAVING * (1 - searched["flops"])
            if costs.has_tiles_to_give(job) and self._least("tiles") < 0.6 * goal:
                searched["tiles"] = goal
        self.space, self.fills = self._space(searched), "tiles" in searched

    def filled(self, choice: Choice) -> Choice:
        """Spend what the preference for whole tiles left over, where it adds the fewest tiles."""
        if not (self.fills and self.space.fits(choice)):
            return choice
        levels, tiles, asked = np.array(choice), self._shares["tiles"], self._space(self._asked)
        while levels.any():
            options = levels - np.eye(len(levels), dtype=int)[levels > 0]
            if not len(options := options[asked.fits(options)]):
                break
            added = tiles(self._counts(options)) - tiles(self._counts(levels))
            spent = asked.cost(options) - asked.cost(levels)
            levels = options[np.argmin(added / np.maximum(spent, 1e-12))]
        if asked.budget - asked.cost(levels) > _WIDE_GAP:
            trades = (_traded(asked, levels, unit) for unit in np.flatnonzero(levels).tolist())
            fitting = [levels, *filter(asked.fits, trades)]
            levels = max(fitting, key=lambda each: float(asked.cost(each)))
        return tuple(levels.tolist())

    def finish(self, choice: Choice, measure: Callable[[Array], float | None]) -> Choice:
        """Hold the budgets to trial exports. `measure` times that of some channel counts."""
        budgets, choice = dict(self._asked), self.filled(choice)
        actions = RLHelper(self.space).actions(choice)
        for _ in range(_CONFIRMATIONS if "latency" in budgets else 0):
            counts = self._counts(np.array(choice))
            measured = measure(counts)
            if measured is None or measured <= self._slack * self._asked["latency"]:
                break
            tighter = float(self._shares["latency"](counts)) * self._asked["latency"] / measured
            budgets["latency"] = max(tighter, self._least("latency"))
            choice = RLHelper(self._space(budgets)).plan(actions)
        fitting = None
        for tried in range(1, 2 * _CONFIRMATIONS + 1) if self._file else ():
            assert self._file is not None
            fitting = choice if self._file.correct(self._counts(np.array(choice))) else fitting
            earlier, choice = choice, RLHelper(self._space(budgets)).plan(actions)
            if choice == earlier or (fitting and tried >= _CONFIRMATIONS):
                break
        return fitting or choice

    def gaps(self, counts: Array) -> dict[str, BudgetReport]:
        return {
            f"keep_{name}": budget_report(
                most, float(self._shares[name](counts)), name == "latency"
            )
            for name, most in self._asked.items()
        }

    def _least(self, name: str) -> float:
        return float(self._shares[name](self._table[:, -1]))

    def _counts(self, choices: Array) -> Array:
        return self._table[np.arange(len(self._units)), choices]

    def _space(self, budgets: Mapping[str, float]) -> Space:
        """Several budgets become one: the tightest counts, on the first one's scale."""
        if self._file:
            return self._space_for_file(budgets, self._file)
        first = next(iter(budgets.values()), 1.0)

        def cost(choices: Array) -> Array:
            counts = self._counts(choices)
            return np.max([self._shares[n](counts) * first / b for n, b in budgets.items()], axis=0)

        return Space(self._units, cost, first)

    def _space_for_file(self, budgets: Mapping[str, float], file: FileCosts) -> Space:
        """The costs are shares of the original's."""

        def used(choices: Array) -> Array:
            counts = self._counts(choices)
            shares = [self._shares[name](counts) / most for name, most in budgets.items()]
            return together(np.array([*shares, *(share(counts) for share in file.shares())]))

        whole = float(used(np.zeros(len(self._units), int)))
        space = Space(self._units, lambda choices: used(choices) / whole, min(1 / whole, 1.0))
        # A trial has shown that the narrowest plan fits, whatever the estimate says of it.
        return replace(space, budget=max(space.budget, float(space.cost(space.harshest))))


def _traded(space: Space, levels: Array, unit: int) -> Array:
    """Give this unit one more step, paid for by the others that are widest."""
    levels, harshest = levels.copy(), space.harshest
    levels[unit] -= 1
    while not space.fits(levels):
        others = [i for i in np.flatnonzero(levels < harshest) if i != unit]
        if not others:
            break
        levels[min(others, key=lambda i: levels[i] / harshest[i])] += 1
    return levels
