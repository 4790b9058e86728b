"""These are the errors that reach users."""


class KerfError(Exception):
    """The user can put this right. The message names the cause and the fix."""


class ExportError(KerfError):
    """A format cannot hold this model, or its file does not behave like the model."""
