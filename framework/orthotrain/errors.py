"""The errors that orthotrain raises on purpose. The command line prints no traceback for them."""


class UsageError(ValueError):
    """A mistake that the user can mend: a bad setting, argument or file. Exit status 2."""


class Declined(UsageError):
    """An implementation was named for a request that it can't serve."""


class RunFailed(RuntimeError):
    """A run or a gate that started and couldn't succeed. Exit status 1."""


class Interrupted(KeyboardInterrupt):
    """A run that a signal stopped, after it saved. Exit status 128 + the signal's number."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message, signal)
        self.message, self.signal = message, signal

    def __str__(self) -> str:
        return self.message
