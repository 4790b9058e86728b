"""The flags are checked against the targets that they choose."""

import dataclasses
import itertools
from collections.abc import Sequence

from kerf.config import targets
from kerf.config.settings import Settings
from kerf.core.errors import KerfError
from kerf.targets.base import Target
from kerf.targets.registry import TARGETS

SIZES = ("max_bytes", "max_ram")
GATE = ("max_drop", "relative_drop")
"""Every learner takes these, as they only judge the result."""
ON_THE_FILE = (*SIZES, "keep_latency", *GATE)
"""These budgets are judged on the file, so they hold under a saved plan too."""


def check_targets(settings: Settings) -> None:
    exported, deployed = targets.exported(settings), targets.deployed(settings)
    for target in (targets.configured(settings, name) for name in TARGETS):
        flag = target.asked_by
        if target.needs_deploy and target.name != deployed.name:
            if flag or target.name in (settings.exports or ()):
                raise KerfError(
                    f"--{flag or f'exports {target.name}'} needs --deploy {target.name}, and this "
                    f"run has --deploy {deployed.name}."
                )
        elif flag and target.name not in (each.name for each in exported):
            raise KerfError(f"--{flag} takes the {target.name} export, which --exports leaves out.")
    for first, second in itertools.combinations(exported, 2):
        if first.filename == second.filename:
            raise KerfError(
                f"{first.name} and {second.name} both write {first.filename}. Leave one of them "
                "out of --exports."
            )
    for target in (*exported, deployed):
        target.check()


def check_timing(settings: Settings) -> None:
    if not (target := targets.deployed(settings)).only_integers:
        return
    for flag in ("latency_batch", "latency_threads"):
        if (value := getattr(settings, flag)) != 1:
            raise KerfError(
                f"--deploy {target.name} runs one sample at a time on one core, so --{flag} is 1; "
                f"got {value}. Leave the flag out."
            )


def check_activations(bits: int, used: Sequence[Target]) -> None:
    if bits not in Target.activation_widths:
        raise KerfError(f"--activation_bits is 8, 16, or 32 for float; got {bits}.")
    for target in (each for each in used if bits not in each.activation_widths):
        widths = " or ".join(map(str, target.activation_widths))
        flag = target.needs_ranges or target.chosen_by or f"deploy {target.name}"
        raise KerfError(f"With --{flag}, --activation_bits is {widths}; got {bits}.")


def with_deploy(settings: Settings) -> Settings:
    if not targets.for_a_file(settings):
        return settings
    target = targets.deployed(settings)
    if settings.keep_latency and not (target.timed or target.simulated):
        timed = ", ".join(name for name, each in TARGETS.items() if each.timed or each.simulated)
        raise KerfError(
            f"--keep_latency is for --deploy {timed}, and not for {target.name}: {target.untimed}."
        )
    if target.simulated and (settings.measure_latency or settings.latency_table):
        raise KerfError(
            f"With --deploy {target.name}, times are the compiler's and the same on any machine. "
            "Leave out --measure_latency and --latency_table."
        )
    if settings.max_ram and not target.arena:
        having = " or ".join(name for name, each in TARGETS.items() if each().arena)
        raise KerfError(f"--max_ram is for --deploy {having}; got --deploy {target.name}.")
    judged = [name for name in SIZES if getattr(settings, name)]
    judged += ["max_drop"] if targets.searches_by_drop(settings) else []
    if judged and target.name not in (settings.exports or TARGETS):
        raise KerfError(
            f"--{judged[0]} is for the {target.name} file, which --exports leaves out. Add it "
            "there, or choose another --deploy."
        )
    return dataclasses.replace(settings, deploy=target.name)
