"""Some settings name files, and must mean the same file wherever they are read."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kerf.core.plan import is_json
from kerf.core.user_code import is_function, located

_PATHS = (
    "model",
    "dataset",
    "data_dir",
    "plan",
    "agent",
    "latency_table",
    "serving_dir",
    "signatures",
    "chat_template",
)
NAMING_FILES = (*_PATHS, "learner", "custom_objects", "class_names", "evaluate")


def portable(name: str, value: Any) -> Any:
    """Return a setting's value in a form that means the same from any folder."""

    def absolute(text: str) -> str:
        if name == "custom_objects":
            return located(text)
        path = Path(text).expanduser()
        if name in ("serving_dir", "class_names") or (name != "learner" and path.exists()):
            return str(path.resolve())
        return located(text) if is_function(text) else text

    return _each_path(name, value, absolute)


def relative(name: str, value: Any, folder: Path) -> Any:
    """Return a portable value with its paths from this folder. Each starts with ./ or ../"""

    def from_folder(text: str) -> str:
        with suppress(ValueError):  # On Windows no relative path leads to another drive.
            if Path(text).is_absolute():
                text = Path(os.path.relpath(text, folder.resolve())).as_posix()
                return text if text.startswith("../") else f"./{text}"
        return text

    return _each_path(name, value, from_folder)


def rebased(name: str, value: Any, folder: Path) -> Any:
    """Undo `relative`. A built-in's or a module's name has no leading dot, and stays."""

    def joined(text: str) -> str:
        is_relative = text.startswith(("./", "../"))
        return os.path.normpath(folder.resolve() / text) if is_relative else text

    return _each_path(name, value, joined)


def _each_path(name: str, value: Any, change: Callable[[str], str]) -> Any:
    if name not in NAMING_FILES or not value or (name == "class_names" and len(value) > 1):
        return value
    if name == "plan" and is_json(value):
        return value
    if name == "learner":
        return ",".join(map(change, value.split(",")))
    return tuple(map(change, value)) if isinstance(value, tuple) else change(value)
