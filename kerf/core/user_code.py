"""A flag can name a module of the user's own, which is imported here."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from kerf.core.errors import KerfError
from kerf.utils.text import gist, suggestion


def is_function(text: str) -> bool:
    """Say whether this is module:function or file.py:function."""
    return bool(re.fullmatch(r"(?:[\w.]+|.+\.py):[^\W\d]\w*", text))


def call_function(text: str, flag: str) -> Any:
    name, _, attribute = text.rpartition(":")
    with _imported(name, flag) as module:
        function = getattr(module, attribute, None)
        if not callable(function):
            raise KerfError(
                f"{flag} {text}: {name} has no function {attribute}."
                + suggestion(attribute, dir(module))
            )
        return function()


def find_object(text: str, flag: str) -> Any:
    name, _, attribute = text.rpartition(":")
    with _imported(name, flag) as module:
        if not hasattr(module, attribute):
            raise KerfError(
                f"{flag} {text}: {name} has no {attribute}.{suggestion(attribute, dir(module))}"
            )
        return getattr(module, attribute)


def objects_in(names: Sequence[str]) -> dict[str, Any]:
    """Return the classes and functions that these modules hold, but for Keras's own."""
    found: dict[str, Any] = {}
    for name in names:
        with _imported(name, "--custom_objects") as module:
            found |= {
                key: value
                for key, value in vars(module).items()
                if (inspect.isclass(value) or inspect.isfunction(value))
                and not str(value.__module__).startswith("keras.")
            }
    return found


def located(text: str) -> str:
    """Return a name for the same module or function that works from any folder."""
    name, colon, attribute = text.rpartition(":") if is_function(text) else (text, "", "")
    path = Path(name if name.endswith(".py") else f"{name}.py").expanduser()
    return f"{path.resolve()}{colon}{attribute}" if path.is_file() else text


@contextmanager
def _imported(name: str, flag: str) -> Iterator[ModuleType]:
    """Its folder is on the path for as long as its code runs, so it can import its neighbours."""
    path = Path(name).expanduser().resolve() if name.endswith(".py") else None
    folder = str(path.parent if path else Path.cwd())
    if path and not path.is_file():
        raise KerfError(f"{flag}: there is no file {name!r}.")
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(path.stem if path else name)
        if path and Path(module.__file__ or "").resolve() != path:
            raise KerfError(f"{flag}: Python has another module named {path.stem}. Rename {name}.")
        yield module
    except KerfError:
        raise
    except Exception as error:  # The user's code may raise anything.
        missing = isinstance(error, ModuleNotFoundError) and name.startswith(error.name or "?")
        raise KerfError(
            f"{flag}: there is no module {name!r} here or installed. Give its .py file's path."
            if missing
            else f"{flag}: {name} raised {type(error).__name__}: {gist(error)}."
        ) from error
    finally:
        sys.path.remove(folder)
