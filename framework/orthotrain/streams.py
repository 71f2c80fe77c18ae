"""Keeps a standard stream that is closed, or that lacks a character, from ending the work."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO, cast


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
