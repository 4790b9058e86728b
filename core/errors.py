"""The errors that reach users."""


class KerfError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


class ExportError(KerfError):
    """A format cannot hold this model, or its file does not behave like the model."""
