"""Remembers the work done on a source until the source changes. Safe under parallel jobs."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from orthotrain.data.token_files import Summary, open_bare, summarize
from orthotrain.errors import UsageError
from orthotrain.tokenizer import Tokens

log = logging.getLogger(__name__)

_VERSION = 2  # raise it when the same source would give other tokens
HASHED_UP_TO = 64 << 20  # bytes; a larger source is known by its files' sizes and times


def cache_folder(setting: str | None) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(setting or os.environ.get("ORTHOTRAIN_CACHE") or f"{home}/orthotrain").expanduser()


class Entry:
    """The cache's files for one source, read in one way. A changed source replaces them."""

    def __init__(self, folder: Path, source: Path, files: list[Path], recipe: Any) -> None:
        name = _digest([_VERSION, str(source.resolve()), recipe])[:32]
        self.tokens = folder / f"{name}.tokens"
        self._record = folder / f"{name}.json"  # written last: it vouches for the tokens
        self._source, self._stamp = source, _stamp(source, files)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Map the tokens before leaving: a map outlives the replacement of its file."""
        lock = filelock.FileLock(self.tokens.with_suffix(".lock"))
        try:
            self.tokens.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=2)
            except filelock.Timeout:
                log.info("Waiting for another job that is preparing %s", self._source)
                lock.acquire()
            yield
        except OSError as error:
            raise UsageError(
                f"The token cache in {self.tokens.parent} can't be written: {error.strerror}.\n"
                "Set data.cache_dir to a writable folder with room."
            ) from error
        finally:
            lock.release()

    def recall(self, dtype: str | None = None) -> Summary | None:
        """What `remember` was told, unless the source or the tokens have changed since.

        `dtype` is that of the entry's own tokens, if it has any.
        """
        try:
            record = json.loads(self._record.read_bytes())
            if record["state"] != self._state():
                return None
            summary = Summary(*record["summary"])
            if dtype and record.get("tokens") != self._tokens_stamp():  # touched, or copied here
                if summarize([open_bare(self.tokens, dtype)]).digest != summary.digest:
                    log.warning("%s is damaged, so it is made again.", self.tokens)
                    return None
                self.remember(summary)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        return summary

    def remember(self, summary: Summary) -> None:
        record = {
            "source": str(self._source.resolve()),
            "state": self._state(),
            "summary": summary,
            "tokens": self._tokens_stamp(),
        }
        self._record.write_text(json.dumps(record), encoding="utf-8")

    def write_tokens(self, blocks: Iterable[Tokens], dtype: str) -> None:
        partial = self.tokens.with_suffix(".partial")
        try:
            with partial.open("wb") as stream:
                for block in blocks:
                    stream.write(block.astype(dtype).data)
                stream.flush()
                os.fsync(stream.fileno())
            self._record.unlink(missing_ok=True)
            partial.replace(self.tokens)
        finally:
            partial.unlink(missing_ok=True)

    def _tokens_stamp(self) -> str | None:
        return _stamp(self.tokens, [self.tokens]) if self.tokens.exists() else None

    def _state(self) -> list[Any]:
        return [self._stamp, self.tokens.stat().st_size if self.tokens.exists() else None]


def _stamp(source: Path, files: list[Path]) -> str:
    """Changes when the files do. A clock's tick can hide an edit, so small ones are read."""
    stats = [file.stat() for file in files]
    marks: list[Any] = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    if sum(stat.st_size for stat in stats) <= HASHED_UP_TO:
        marks = [_content_digest(file) for file in files]
    return _digest([[str(file.relative_to(source)) for file in files], marks])


def _content_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
