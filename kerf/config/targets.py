"""The settings choose the targets, and give each its own flags."""

from kerf.config.settings import Settings
from kerf.learners.registry import DEFAULT as DEFAULT_LEARNER
from kerf.learners.registry import find_chain
from kerf.targets.base import Target
from kerf.targets.registry import ANY_WIDTH, DEFAULT, FOR_RAM, TARGETS


def configured(settings: Settings, name: str) -> Target:
    return TARGETS[name](settings.pick(TARGETS[name].Options))


def exported(settings: Settings) -> list[Target]:
    """By default these are the targets that a flag names, or else the usual one."""
    own, every = deployed(settings), [configured(settings, name) for name in TARGETS]
    asked = [own.name] if settings.deploy else []
    for each in (x for x in every if not x.needs_deploy):
        clashes = own.only_integers and each.filename == own.filename
        asked += [each.name] * bool(each.asked_by or (each.needs_ranges and not clashes))
    names = settings.exports or asked or [DEFAULT, own.name]
    return [configured(settings, name) for name in dict.fromkeys(names)]


def for_a_file(settings: Settings) -> bool:
    """Say whether the run aims at a file's size, RAM, time or metric. A gate aims at nothing."""
    sizes = settings.max_bytes or settings.max_ram
    return bool(sizes or settings.keep_latency or searches_by_drop(settings))


def searches_by_drop(settings: Settings) -> bool:
    entries = find_chain(settings.learner or DEFAULT_LEARNER).values()
    return settings.max_drop is not None and any("max_drop" in e.budgets for e in entries)


def implied(settings: Settings) -> str | None:
    """Return the target that needs --deploy and that other flags ask for, if any do."""
    for target in (configured(settings, name) for name in TARGETS):
        if target.needs_deploy and (target.chosen_by or target.name in (settings.exports or ())):
            return target.name
    return FOR_RAM if settings.max_ram else None


def deployed(settings: Settings) -> Target:
    """Return the target that the budgets are for."""
    entries = find_chain(settings.learner or DEFAULT_LEARNER).values()
    in_bits = not for_a_file(settings) and any("average_bits" in e.budgets for e in entries)
    return configured(settings, settings.deploy or (ANY_WIDTH if in_bits else DEFAULT))
