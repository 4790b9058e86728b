"""The run folder: where it goes, and how it is written without losing anything."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kerf.core.errors import KerfError
from kerf.core.settings import DEFAULTS, Settings

FILES = (
    "model.keras",
    "model.tflite",
    "model.kerf",
    "serving",
    "plan.json",
    "latency.json",
    "flags.txt",
    "report.json",
)
_FLAGS_HEADER = "# kerf-flags, version 1. To repeat the run: kerf --flagfile flags.txt"
_NOT_REPEATED = ("output_dir", "overwrite", "quiet", "verbose")
_PATHS = ("model", "dataset", "data_dir", "plan", "latency_table")


def fresh_name(learner: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{learner}"
    names = (Path("runs") / (f"{stem}-{n}" if n > 1 else stem) for n in range(1, 10_000))
    return next(name for name in names if not name.exists())


def check_destination(folder: Path, overwrite: bool, settings: Settings) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise KerfError(f"The run folder can't be {folder}: {existing} is a file.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise KerfError(f"Can't write to {existing}. Choose another --output_dir.")
    taken = [folder / name for name in FILES if os.path.lexists(folder / name)]
    if taken and not overwrite:
        raise KerfError(
            f"{folder} already holds {taken[0].name}. Choose another --output_dir, or pass "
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
            for name in FILES:
                if os.path.lexists(folder / name):
                    (folder / name).rename(old / name)
                if (new / name).exists():
                    (new / name).rename(folder / name)
    except OSError as error:
        raise KerfError(
            f"Can't write the run folder {folder}: {error.strerror or error}."
        ) from error


def flagfile(settings: Settings) -> str:
    """Every setting, defaults too, so that a later change of a default changes nothing."""
    lines = [_FLAGS_HEADER]
    for name in DEFAULTS:
        value = getattr(settings, name)
        if value is None and name in ("model", "dataset"):
            lines.append(f"# The {name} was passed in Python: add --{name}=FILE.")
        if value is None or value == () or name in _NOT_REPEATED:
            continue
        if name in _PATHS and Path(value).expanduser().exists():
            value = Path(value).expanduser().resolve()
        if isinstance(value, bool):
            lines.append(f"--{'' if value else 'no'}{name}")
        else:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
            lines.append(f"--{name}={' '.join(text.splitlines())}")
    return "\n".join(lines) + "\n"
