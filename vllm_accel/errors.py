"""The error that users are meant to read."""

from collections.abc import Iterator


class AccelError(RuntimeError):
    """A set-up that cannot work. The message names the cause and the hint."""


class SeveralErrors(AccelError):
    """Reads as the first of `messages`, which may be the cause of the rest. `doctor` lists all."""

    def __init__(self, *messages: str) -> None:
        super().__init__(messages[0])
        self.messages = list(messages)


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and each earlier one that led to it."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
