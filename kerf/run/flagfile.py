"""flags.txt holds a run's settings, so that it can be repeated or resumed."""

from pathlib import Path
from typing import Any

from kerf.config.settings import DEFAULTS, OPTIONS, Settings
from kerf.core.user_code import is_function, located

_FLAGS_HEADER = "# kerf-flags, version 2. To repeat the run: kerf --flagfile flags.txt"
_NOT_REPEATED = ("output_dir", "overwrite", "resume", "quiet", "verbose")
_PATHS = ("model", "dataset", "data_dir", "plan", "agent", "latency_table", "serving_dir")


def portable(name: str, value: Any) -> Any:
    """Return a setting's value in a form that means the same from any folder."""
    if name == "custom_objects":
        return tuple(map(located, value))
    if name == "learner" and value:
        return ",".join(located(each) if is_function(each) else each for each in value.split(","))
    if name == "class_names" and len(value) == 1:
        return (str(Path(value[0]).expanduser().resolve()),)
    if name not in _PATHS or value is None:
        return value
    if name == "serving_dir" or Path(value).expanduser().exists():
        return str(Path(value).expanduser().resolve())
    return located(value) if is_function(value) else value


def flagfile(settings: Settings) -> str:
    """List every setting, defaults too, so that a later change of a default changes nothing."""
    lines = [_FLAGS_HEADER]
    for name in DEFAULTS:
        value = portable(name, getattr(settings, name))
        if value is None and name in ("model", "dataset"):
            lines.append(f"# The {name} was passed in Python: add --{name}=FILE.")
        if value is None or value == () or name in _NOT_REPEATED:
            continue
        if isinstance(value, bool):
            lines.append(f"--{'' if value else 'no'}{name}")
        else:
            lines.append(f"--{name}={OPTIONS[name].to_text(value)}")
    return "\n".join(lines) + "\n"
