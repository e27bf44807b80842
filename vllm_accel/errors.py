"""The error that users are meant to read."""


class AccelError(RuntimeError):
    """A set-up that cannot work. The message names the cause and the cure."""
