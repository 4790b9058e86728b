"""A swap spares a few units of a plan, and others pay for that (EvoPress; Sieberling et al., 2025).

It reaches plans that no sensitivity leads to, as where two units' errors cancel.
"""

import numpy as np

from kerf.core.space import Choice
from kerf.rl_agents.rl_helper import RLHelper

_REACH = 0.1
"""On a long ladder, a swap moves a unit by up to this share of it."""


def swapped(helper: RLHelper, choice: Choice, rng: np.random.Generator) -> Choice:
    levels, top = np.array(choice), helper.space.harshest
    steps = rng.integers(1, np.maximum(_REACH * top, 1) + 1)
    spared = rng.permutation(np.flatnonzero(levels))[: min(rng.integers(1, 4, 2))]
    levels[spared] = np.maximum(levels - steps, 0)[spared]
    while not helper.space.fits(levels):
        able = np.flatnonzero(levels < top)
        unit = rng.choice(others if len(others := np.setdiff1d(able, spared)) else able)
        levels[unit] = min(levels[unit] + steps[unit], top[unit])
    return helper.fill(levels, levels * helper.spacing)
