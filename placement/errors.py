"""The error that users read."""


class StagehandError(RuntimeError):
    """A fault that the user can mend. The message names the cause and the way out."""
