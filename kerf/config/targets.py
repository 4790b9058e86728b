"""The settings choose the targets, and give each its own flags."""

from kerf.config.settings import Settings
from kerf.learners.registry import DEFAULT as DEFAULT_LEARNER
from kerf.learners.registry import find_chain
from kerf.targets.base import Target
from kerf.targets.registry import ANY_WIDTH, DEFAULT, TARGETS


def configured(settings: Settings, name: str) -> Target:
    return TARGETS[name](settings.pick(TARGETS[name].Options))


def exported(settings: Settings) -> list[Target]:
    return [configured(settings, name) for name in dict.fromkeys(settings.exports or TARGETS)]


def for_a_file(settings: Settings) -> bool:
    """Say whether a budget is on a file's size, time or metric."""
    return bool(settings.max_bytes or settings.keep_latency or settings.max_drop is not None)


def deployed(settings: Settings) -> Target:
    """Return the target that the budgets are for."""
    entries = find_chain(settings.learner or DEFAULT_LEARNER).values()
    in_bits = not for_a_file(settings) and any("average_bits" in e.budgets for e in entries)
    return configured(settings, settings.deploy or (ANY_WIDTH if in_bits else DEFAULT))
