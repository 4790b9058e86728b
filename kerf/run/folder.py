"""The run folder: where it goes, and how it is written without losing anything."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kerf.config.settings import DEFAULTS, OPTIONS, Settings
from kerf.core import checkpoint
from kerf.core.errors import KerfError
from kerf.core.user_code import is_function, located
from kerf.targets.registry import TARGETS
from kerf.utils.files import flush_to_disk

FILES = (
    "flags.txt",
    *(name for target in TARGETS.values() for name in (target.filename, *target.companions)),
    "plan.json",
    "agent.json",
    "sweep",
    "latency.json",
    "tensorboard",
    "report.html",
    "report.json",
)
"""In the order in which they appear: flags.txt marks a run folder, report.json a finished one."""
_FLAGS_HEADER = "# kerf-flags, version 1. To repeat the run: kerf --flagfile flags.txt"
_NOT_REPEATED = ("output_dir", "overwrite", "resume", "quiet", "verbose")
_PATHS = ("model", "dataset", "data_dir", "plan", "agent", "latency_table", "serving_dir")


def fresh_name(learner: str) -> Path:
    names = "+".join(name.rpartition(":")[2] for name in learner.split(","))
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{names}"
    paths = (Path("runs") / (f"{stem}-{n}" if n > 1 else stem) for n in range(1, 10_000))
    return next(path for path in paths if not path.exists())


def check_destination(folder: Path, overwrite: bool, settings: Settings) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise KerfError(f"The run folder can't be {folder}: {existing} is a file.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise KerfError(f"Can't write to {existing}. Choose another --output_dir.")
    if (folder / checkpoint.FOLDER).exists() and not overwrite:
        raise KerfError(
            f"{folder} holds a run that didn't finish. Pass --resume to go on with it, or "
            "--overwrite to start again."
        )
    taken = [folder / name for name in FILES if os.path.lexists(folder / name)]
    if taken and not overwrite:
        raise KerfError(
            f"{folder} already holds {taken[-1].name}. Choose another --output_dir, or pass "
            "--overwrite to replace that run."
        )
    source = Path(settings.model or "").expanduser().resolve()
    if any(source.is_relative_to(path.resolve()) for path in taken):
        raise KerfError(
            f"This run would replace its own model, {source}. Choose another --output_dir."
        )
    if taken and not (folder / "flags.txt").is_file():
        raise KerfError(
            f"{folder} holds {taken[0].name} but is not a run folder, so --overwrite won't touch "
            "it. Choose another --output_dir."
        )


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. Its files replace the earlier run's only once all are written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".kerf-") as scratch:
            new, old = Path(scratch) / "new", Path(scratch) / "old"
            new.mkdir()
            old.mkdir()
            yield new
            flush_to_disk(new)
            for name in reversed(FILES[1:]):
                if os.path.lexists(folder / name):
                    (folder / name).rename(old / name)
            for name in FILES:
                if (new / name).exists():
                    (new / name).replace(folder / name)
    except OSError as error:
        raise KerfError(
            f"Can't write the run folder {folder}: {error.strerror or error}."
        ) from error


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
