"""Where orthotrain's messages go: to a terminal that may close, and to a run's log file."""

import errno
import logging
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO, cast

from orthotrain.errors import ON_PURPOSE

_root = logging.getLogger("orthotrain")

# Pass this as a record's `extra` to write it only to the log file, when the terminal shows the same
# thing in another way.
UNPRINTED = {"unprinted": True}


class _Printer(logging.Handler):
    """Prints messages. It looks up the stream each time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "unprinted", False):
            stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
            with suppress(OSError):  # a closed terminal must not end a run
                print(self.format(record), file=stream, flush=True)


class _Appender(logging.Handler):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def emit(self, record: logging.LogRecord) -> None:
        append_log(self.path, self.format(record))


def append_log(path: Path, message: str) -> None:
    """Append a line. A full disk is ignored here, since the next checkpoint reports it."""
    with suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
        file.write(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {message}\n")


def explain(error: BaseException) -> str:
    """The message of an error that was raised on purpose, and the traceback of any other."""
    if isinstance(error, ON_PURPOSE):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()


@contextmanager
def printing_logs() -> Iterator[None]:
    """Print messages as plain lines. Nested uses print each once."""
    if any(isinstance(handler, _Printer) for handler in _root.handlers):
        yield
        return
    level, propagate = _root.level, _root.propagate
    _root.setLevel(level or logging.INFO)
    _root.propagate = False
    try:
        with steady_streams(), _handled_by(_Printer()):
            yield
    finally:
        _root.setLevel(level)
        _root.propagate = propagate


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Print messages, and append them to a file."""
    with printing_logs(), _handled_by(_Appender(path)):
        yield


@contextmanager
def logging_errors_only() -> Iterator[None]:
    """For the ranks after the first, which would repeat its messages."""
    level = _root.level
    _root.setLevel(logging.ERROR)
    try:
        yield
    finally:
        _root.setLevel(level)


@contextmanager
def _handled_by(handler: logging.Handler) -> Iterator[None]:
    _root.addHandler(handler)
    try:
        yield
    finally:
        _root.removeHandler(handler)


class SteadyStream:
    """Escapes what the stream can't encode, and discards output once the reader has gone.

    That happens when a command such as `head` exits, or when the terminal is closed.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.is_lost = stream, False

    def write(self, text: str) -> int:
        with self._ignoring_closed_output():
            try:
                self._stream.write(text)
            except UnicodeEncodeError:
                encoding = self._stream.encoding or "ascii"
                self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._ignoring_closed_output():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _ignoring_closed_output(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            self.is_lost = True
            # Python flushes the stream itself at exit, so that has to succeed too.
            with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def steady_streams() -> Iterator[None]:
    """Make standard output and standard error `SteadyStream`s."""
    if isinstance(sys.stdout, SteadyStream) or None in (sys.stdout, sys.stderr):
        yield
        return
    out, err = (cast(TextIO, SteadyStream(one)) for one in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()
