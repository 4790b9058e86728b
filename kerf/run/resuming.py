"""--resume finds the earlier run, and makes sure that this one is the same."""

import dataclasses
import json
from collections.abc import Set
from pathlib import Path
from typing import Any

from kerf.config import flags, targets
from kerf.config.deploying import GATE
from kerf.config.paths import portable
from kerf.config.settings import DEFAULTS, Settings
from kerf.core import checkpoint
from kerf.core.checkpoint import Checkpoint
from kerf.core.errors import KerfError
from kerf.core.plan import read_document
from kerf.run.flagfile import flagfile
from kerf.run.migration import migrate
from kerf.utils.console import Console
from kerf.utils.files import atomic

_FOR_THIS_START = ("output_dir", "overwrite", "resume", "time_limit", "strategy")
_WRITTEN = ("exports", "serving_dir", "signatures", "tensorboard", "include_samples")
_FREE = (*_FOR_THIS_START, *_WRITTEN, "quiet", "verbose")
"""None of these changes the plan or the weights that a whole run arrives at."""


def resumed(
    settings: Settings, named: Set[str], has_model: bool
) -> tuple[Settings, Settings | None]:
    """Return the earlier run's settings under the given ones, and the earlier ones alone."""
    folder = Path(settings.output_dir).expanduser() if settings.output_dir else _latest()
    stored = folder / checkpoint.FOLDER / "flags.txt"
    if stored.is_file():
        _about(stored.parent)
    elif (folder / "report.json").is_file() and not settings.overwrite:
        stored = folder / "flags.txt"
    elif has_model or settings.model or settings.learner or settings.plan:
        return settings, None  # It was lost before it had anything to keep.
    else:
        raise KerfError(f"There is no run to resume in {folder}. Give the whole command again.")
    earlier = flags.parse([f"--flagfile={stored}"])
    named = {*named, *_FOR_THIS_START, *(["model"] if has_model else [])}
    if "max_drop" not in named:  # A default --max_drop brings its own unit.
        named.discard("relative_drop")
    given = {
        name: value
        for name, value in vars(settings).items()
        if value != DEFAULTS[name] or name in named
    }
    return dataclasses.replace(earlier, **{**given, "output_dir": str(folder)}), earlier


def _latest() -> Path:
    found = sorted(Path("runs").glob(f"*/{checkpoint.FOLDER}"), key=lambda p: p.stat().st_mtime)
    if not found:
        raise KerfError("There is no unfinished run under runs/. Give its folder as --output_dir.")
    return found[-1].parent


def check_unchanged(settings: Settings, earlier: Settings) -> None:
    checks: tuple[str, ...] = () if targets.searches_by_drop(settings) else GATE
    checks += ("keep_latency",) if settings.plan else ()
    for name in (*_WRITTEN, *checks) if is_finished(settings) else ():
        now, then = (portable(name, getattr(s, name)) for s in (settings, earlier))
        if now != then:
            raise KerfError(
                f"The run in {settings.output_dir} has finished, so --{name} can't change what it "
                f"wrote. Start another with --plan {settings.output_dir} and no --resume."
            )
    for name in DEFAULTS.keys() - {*_FREE, *checks}:
        now, then = (portable(name, getattr(s, name)) for s in (settings, earlier))
        # A file may have moved, as to another runtime. Its content is checked later.
        if now != then and name not in ("model", "dataset", "data_dir"):
            raise KerfError(
                f"The run in {settings.output_dir} has --{name} {then}, and this one {now}. Leave "
                "the flag out, or start again with --overwrite and no --resume."
            )


def is_finished(settings: Settings) -> bool:
    """Say whether --resume has nothing left to do."""
    if not (settings.resume and settings.output_dir) or settings.overwrite:
        return False
    folder = Path(settings.output_dir).expanduser()
    return (folder / "report.json").is_file() and not (folder / checkpoint.FOLDER).exists()


def check_inputs(folder: Path, digests: dict[str, str], stored: dict[str, Any]) -> None:
    """`digests` identify the model, the data and the task. Earlier releases kept no task's."""
    if changed := [name for name, now in digests.items() if stored.get(name, now) != now]:
        what = "loss or metric" if changed[0] == "task" else changed[0]
        raise KerfError(
            f"The run in {folder} had another {what}. Give the same, or start again with "
            "--overwrite and no --resume."
        )


def open_checkpoint(settings: Settings, digests: dict[str, str], console: Console) -> Checkpoint:
    if not settings.output_dir:
        return Checkpoint()
    folder = Path(settings.output_dir).expanduser() / checkpoint.FOLDER
    if settings.resume and folder.exists():
        check_inputs(folder.parent, digests, stored := _about(folder))
        if stored["version"] < checkpoint.VERSION:
            migrate(folder)
            with atomic(folder / "checkpoint.json") as draft:
                draft.write_text(json.dumps(stored | {"version": checkpoint.VERSION}), "utf-8")
        console.say(f"Resuming the run in {folder.parent}.")
    else:
        checkpoint.discard(folder)
    about = {"format": checkpoint.FORMAT, "version": checkpoint.VERSION, **digests}
    files = {"checkpoint.json": json.dumps(about), "flags.txt": flagfile(settings)}
    return Checkpoint(folder, files, console.warn)


def _about(folder: Path) -> dict[str, Any]:
    path = folder / "checkpoint.json"
    return read_document(path, "checkpoint", checkpoint.FORMAT, checkpoint.VERSION)
