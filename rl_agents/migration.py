"""The agents in versions 1 and 2 of agent.json saw other states than today's does."""

import math

import numpy as np

from kerf.core.errors import KerfError
from kerf.core.space import Choice
from kerf.rl_agents.ddpg.networks import squashed_output
from kerf.rl_agents.rl_helper import STATE_SIZE, RLHelper
from kerf.utils.arrays import Array


def widened(actor: list[Array], critic: list[Array]) -> tuple[list[Array], list[Array]]:
    """A portable agent lacked the state's last value, so it gets no weight on that.

    A critic reads the state, the action, and then their products.
    """
    last = STATE_SIZE - 1
    firsts = np.insert(actor[0], last, 0, 0), np.insert(critic[0], [last, 2 * last + 1], 0, 0)
    return [firsts[0], *actor[1:]], [firsts[1], *critic[1:]]


def named_plan(helper: RLHelper, actor: list[Array], normalise: bool) -> Choice:
    """Return the plan of an actor that named each unit's level in turn, by the unit's index.

    After the index it saw the unit's four sizes, parameters, stride, share of the cost and kind;
    the parameters of the later units; and the budget used and left.
    """
    space, units, top = helper.space, helper.space.units, helper.space.harshest
    shapes = ((1,) * (4 - len(unit.shape)) + unit.shape for unit in units)
    sizes = np.log(
        [
            [math.prod(shape[:-3]), *shape[-3:], unit.parameters, unit.stride]
            for shape, unit in zip(shapes, units, strict=True)
        ]
    )
    measures = np.column_stack([sizes, space.cost(0 * top) - space.cost(np.diag(top))])
    parameters, kinds = [x.parameters for x in units], sorted({x.kind for x in units})
    fixed = np.column_stack(
        [
            np.eye(len(units)),
            measures / np.maximum(measures.max(axis=0), 1e-12),
            [[unit.kind == kind for kind in kinds] for unit in units],
            1 - np.cumsum(parameters) / sum(parameters),
        ]
    )
    if len(actor[0]) != fixed.shape[1] + 2:
        raise KerfError("The --agent is for another model. Leave it out.")
    floor, decided, actions = float(space.cost(top)), top.copy(), np.zeros(len(units))
    for unit, state in enumerate(fixed):
        used = min((float(space.cost(decided)) - floor) / max(space.budget - floor, 1e-9), 2)
        actions[unit] = squashed_output(actor, np.r_[state, used, 1 - used], normalise)[0]
        decided[unit] = np.rint(actions[unit] * top[unit])
    return helper.plan(actions)
