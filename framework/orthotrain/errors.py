"""The errors that orthotrain raises on purpose. The command line prints no traceback for them."""


class UsageError(ValueError):
    """A mistake that the user can mend: a bad setting, argument or file. Exit status 2."""


class Declined(UsageError):
    """Something was asked of an implementation or a switch that it can't serve.

    In a gate this skips the check, unless `broken` says that the plugin raised an error when it
    was asked. `setting` is what declined, such as "ops.attention=sdpa", and `reason` is why, in
    a few words. Both are optional.
    """

    def __init__(
        self, *args: object, setting: str = "", reason: str = "", broken: bool = False
    ) -> None:
        super().__init__(*args)
        self.setting, self.reason, self.broken = setting, reason or str(self), broken


class RunFailed(RuntimeError):
    """A run or a gate that started and couldn't succeed. Exit status 1."""


class Interrupted(KeyboardInterrupt):
    """A run that a signal stopped, after it saved. Exit status 128 + the signal's number."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message, signal)
        self.message, self.signal = message, signal

    def __str__(self) -> str:
        return self.message


ON_PURPOSE = UsageError, RunFailed, Interrupted


def one_line(error: BaseException) -> str:
    """Another library's error, to quote in one of ours."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
