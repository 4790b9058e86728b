"""flags.txt holds a run's settings, so that it can be repeated or resumed."""

from pathlib import Path

from kerf.config.flags import HEADER, VERSION
from kerf.config.paths import portable, relative
from kerf.config.settings import DEFAULTS, OPTIONS, Settings

_NOT_REPEATED = ("output_dir", "overwrite", "resume", "quiet", "verbose")


def flagfile(settings: Settings, folder: Path | None = None) -> str:
    """List every setting, defaults too, so that a later change of a default changes nothing.

    Paths start from the `folder` that the file is for. Without one they are absolute.
    """
    lines = [
        f"{HEADER}{VERSION}. To repeat the run: kerf --flagfile flags.txt",
        "# A path that begins with ./ or ../ starts from the folder of this file.",
    ]
    for name in DEFAULTS:
        value = portable(name, getattr(settings, name))
        value = relative(name, value, folder) if folder else value
        if value is None and name in ("model", "dataset"):
            lines.append(f"# The {name} was passed in Python: add --{name}=FILE.")
        if value is None or value == () or name in _NOT_REPEATED:
            continue
        if isinstance(value, bool):
            lines.append(f"--{'' if value else 'no'}{name}")
        else:
            lines.append(f"--{name}={OPTIONS[name].to_text(value)}")
    return "\n".join(lines) + "\n"
