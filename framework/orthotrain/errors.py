"""The errors that orthotrain raises on purpose. The command line prints them without a traceback."""


class UsageError(ValueError):
    """A mistake that the user can mend: a bad setting, argument or file. Exit status 2."""


class Declined(UsageError):
    """An implementation was named for a request that it can't serve."""


class RunFailed(RuntimeError):
    """A run or a gate that started and couldn't succeed. Exit status 1."""
