"""This is the one place where absl flags are defined and read."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from kerf.config import aliases, paths
from kerf.config.options import Option
from kerf.config.settings import DEFAULTS, OPTIONS, Settings
from kerf.core.errors import KerfError
from kerf.learners.registry import LEARNERS, takers
from kerf.utils.files import open_text
from kerf.utils.text import gist, suggestion

HEADER = "# kerf-flags, version "
VERSION = 3
"""A run's own flagfile begins with these two."""
_USAGE = """\
Kerf compresses a Keras model to a budget, and writes files for TF-Serving and LiteRT.

  kerf --learner weight-sparse
  kerf --inspect --model model.keras --dataset data.npz
  kerf --learner auto --model model.keras --dataset data.npz --max_bytes 45KB
  kerf --learner weight-sparse --model model.keras --dataset data.npz --sparsity 0.9
  kerf --learner uniform-quant --model model.keras --dataset data.npz --weight_bits 4
  kerf compare model.keras model.tflite --dataset data.npz

A switch --x is turned off by --nox. --flagfile FILE reads flags from a file, one to a line."""
_BY_TASK = {
    "Give the model and its data": "model custom_objects allow_code dataset label_column "
    "class_names input_scale input_offset metric evaluate",
    "Set a budget": "learner inspect max_bytes max_ram keep_latency max_drop rules",
    "Prune": "sparsity sparsity_pattern keep_flops keep_params skip_layers",
    "Quantize": "weight_bits average_bits activation_bits integer_io uint8_io",
    "Spend less time, or more": "effort search finetune_steps batch_size time_limit resume plan",
    "Deploy": "output_dir overwrite exports deploy serving_dir serving_runtime quiet",
}
"""--help shows these flags."""


def parse(arguments: Sequence[str]) -> Settings:
    return Settings.from_keywords(read(arguments))


def read(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the flags that are given, as the keywords of `kerf.compress`."""
    # A registry of our own, so that no flag clashes with those of the user's program.
    values = flags.FlagValues()
    for name, spec in OPTIONS.items():
        # Values stay text here: `Settings` converts them, with the same messages as in the API.
        define = flags.DEFINE_boolean if spec.kind is bool else flags.DEFINE_string
        define(name, None, spec.help, flag_values=values)
    for alias, name in aliases.FLAGS.items():
        flags.DEFINE_string(alias, None, OPTIONS[name].help, flag_values=values)
    try:
        _, *extra = values(["kerf", *_expanded(arguments, ())])
    except flags.UnrecognizedFlagError as error:
        near = suggestion(f"--{error.flagname}", [f"--{name}" for name in OPTIONS])
        raise KerfError(
            f"There is no flag --{error.flagname}.{near or ' See --helpfull.'}"
        ) from error
    except flags.Error as error:
        raise KerfError(f"{gist(error)}. See --help.") from error
    if extra:
        raise KerfError(f"{extra[0]!r} belongs to no flag. Write --name value; see --help.")
    return {name: values[name].value for name in values if values[name].value is not None}


def _expanded(arguments: Sequence[str], parents: tuple[Path, ...]) -> list[str]:
    """Replace each --flagfile by its flags. absl's own reader fails on what editors save."""
    result: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        match = re.fullmatch(r"--?flagfile(?:=(.*))?", argument)
        if match is None:
            result.append(argument)
            continue
        path = Path(match[1] or next(remaining, "")).expanduser()
        if path.resolve() in parents:
            raise KerfError(f"The flagfile {path} includes itself.")
        result += _expanded(_read_flagfile(path), (*parents, path.resolve()))
    return result


def _read_flagfile(path: Path) -> list[str]:
    try:
        with open_text(path) as file:
            text = file.read()
    except OSError as error:
        raise KerfError(f"Can't read the flagfile {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise KerfError(f"The flagfile {path} is not UTF-8 text. Save it as UTF-8.") from error
    version, arguments = _version(text, path), []
    for line in map(str.strip, text.splitlines()):
        if match := re.fullmatch(r"""(--?\w+)(?:\s*=\s*|\s+)(["']?)(.*)\2""", line):
            name, value = match[1].lstrip("-"), match[3]
            if version >= 3 and name in paths.NAMING_FILES and value:
                found = paths.rebased(
                    name, OPTIONS[name].convert(name, value), path.resolve().parent
                )
                value = OPTIONS[name].to_text(found)
            arguments.append(f"{match[1]}={value}")
        elif line and not line.startswith(("#", "//")):
            arguments.append(line)
    if not arguments:
        raise KerfError(f"The flagfile {path} holds no flags. Write one to a line: --name=value.")
    # Runs wrote this flag while there were two agents.
    return [each for each in arguments if not (version and each.startswith("--ddpg_state="))]


def _version(text: str, path: Path) -> int:
    """Return 0 for a flagfile that no run wrote."""
    version = int(found[1]) if (found := re.match(rf"{HEADER}(\d+)", text)) else 0
    if version > VERSION:
        raise KerfError(
            f"{path} has format version {version}, and this Kerf reads up to {VERSION}. "
            "Upgrade Kerf."
        )
    return version


def describe(name: str, spec: Option) -> str:
    default = DEFAULTS[name]
    choices = f": {', '.join(spec.choices)}" if spec.choices else ""
    parts = [f"{spec.help[0].upper()}{spec.help[1:]}{choices}."]
    names = {"learners": f"One of {', '.join(LEARNERS)}", "takers": " and ".join(takers(name))}
    parts.append(spec.note.format(**names))
    if default is not None and default is not False and default != ():
        shown = ",".join(map(str, default)) if spec.many else default
        parts.append(f"Default: {'on' if default is True else shown}.")
    return " ".join(filter(None, parts))


def help_text(full: bool) -> str:
    """Describe the flags for common tasks, or all of them."""
    groups: dict[str, list[str]] = {}
    for name, spec in OPTIONS.items():
        groups.setdefault(spec.group, []).append(name)
    lines = [_USAGE]
    for title, names in (groups if full else {x: y.split() for x, y in _BY_TASK.items()}).items():
        lines += ["", f"{title}:"]
        for name in names:
            lines += textwrap.wrap(
                describe(name, OPTIONS[name]),
                100,
                initial_indent=f"  --{name:<22}",
                subsequent_indent=" " * 26,
                break_on_hyphens=False,
            )
    if not full:
        return "\n".join([*lines, "", "--helpfull lists every flag."])
    lines += ["", "PocketFlow's names:"]
    lines += [f"  --{alias:<22}--{name}" for alias, name in aliases.FLAGS.items()]
    return "\n".join(lines)
