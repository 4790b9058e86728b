"""These are the errors that reach users."""

from typing import Any


class KerfError(Exception):
    """The user can put this right. The message names the cause and the fix."""


class ExportError(KerfError):
    """A format cannot hold this model."""


class MismatchError(ExportError):
    """A file loads and runs, but does not answer as the model does."""

    result: Any = None
    """Where this ends a run, this is its `Result`, and its folder has the other files."""
