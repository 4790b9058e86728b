"""These are the errors that reach users."""


class KerfError(Exception):
    """The user can put this right. The message names the cause and the fix."""


class ExportError(KerfError):
    """A format cannot hold this model."""


class MismatchError(ExportError):
    """A file loads and runs, but does not answer as the model does."""
