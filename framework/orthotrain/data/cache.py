"""The token cache: keeps a source's tokens until the source changes. Jobs may share it."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from orthotrain.data.token_files import Summary, open_raw, summarize
from orthotrain.errors import UsageError
from orthotrain.system.locks import lock_on

log = logging.getLogger(__name__)

_VERSION = 2  # raise it when the same source would give other tokens
HASHED_UP_TO = 64 << 20  # bytes; a larger source is known by its files' sizes and times

ARRAYS = {
    "starts": "<i8",  # the first token of each document or example
    "counted": "u1",  # for each token of an example, whether the loss counts it
    "places": "<i8",  # the file and the row of each example
    "tensor": "<f4",  # as tensor-NAME: a further value for each token of an example
}
Block = dict[str, NDArray[Any]]  # the next values of "tokens", and of some of `ARRAYS`


class CacheEntry:
    """The cache's files for one source, read in one way. A changed source replaces them.

    Beside the tokens it can hold an array of each kind in `ARRAYS`. `recipe` is the settings that
    the source is read with, and each recipe has its own files. A new `version` overwrites them.
    """

    def __init__(
        self, folder: Path, source: Path, files: list[Path], recipe: Any, version: str = ""
    ) -> None:
        name = _digest([_VERSION, str(source.resolve()), recipe])[:32]
        self.tokens = folder / f"{name}.tokens"
        self._record = folder / f"{name}.json"  # written last, so it marks a finished entry
        self._source, self._change_stamp = source, _change_stamp(source, files) + version
        self._arrays: dict[str, list[str]] = {}  # the stamp and the digest of each

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the entry's lock. A map made under it stays valid if the file is replaced."""
        with contextlib.suppress(OSError):  # taking the lock meets the same error, and reports it
            self.tokens.parent.mkdir(parents=True, exist_ok=True)
        lock = lock_on(self.tokens.with_suffix(".lock"))
        try:
            try:
                lock.acquire(timeout=2)
            except filelock.Timeout:
                log.info("Waiting for another job that is preparing %s", self._source)
                lock.acquire()
            except OSError:
                if not self._record.exists():  # a read-only cache may still have the entry
                    raise
            yield
        except OSError as error:
            raise UsageError(
                f"The token cache in {self.tokens.parent} can't be written: {error.strerror}.\n"
                "Set data.cache_dir to a writable folder with room."
            ) from error
        finally:
            lock.release()

    def load_summary(self, dtype: str | None = None, arrays: Iterable[str] = ()) -> Summary | None:
        """The saved summary, or None if there is none or the source or the entry has changed.

        With `dtype`, the entry's file of tokens is checked too. So is each array in `arrays`.
        """
        try:
            record = json.loads(self._record.read_bytes())
            if record["state"] != self._state():
                return None
            summary, self._arrays = Summary(*record["summary"]), dict(record.get("arrays", {}))
            # A file whose stamp differs was touched or copied here, or else it is damaged.
            for kind in arrays:
                (stamp, digest), file = self._arrays[kind], self._file(kind)
                if stamp != _change_stamp(file, [file]) and digest != _content_digest(file):
                    log.warning("%s is damaged, so it is made again.", file)
                    return None
            if dtype and record.get("tokens") != self._tokens_stamp():
                if summarize([open_raw(self.tokens, dtype)]).digest != summary.digest:
                    log.warning("%s is damaged, so it is made again.", self.tokens)
                    return None
                with contextlib.suppress(OSError):  # it only saves the next run this check
                    self.save_summary(summary)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        return summary

    def save_summary(self, summary: Summary) -> None:
        record = {
            "source": str(self._source.resolve()),
            "state": self._state(),
            "summary": summary,
            "tokens": self._tokens_stamp(),
            "arrays": self._arrays,
        }
        self._record.write_text(json.dumps(record), encoding="utf-8")

    def write(self, blocks: Iterable[Block], arrays: Iterable[str], dtype: str = "") -> None:
        """Write the blocks to one file for each of `arrays`. With `dtype`, write tokens too."""
        dtypes = {kind: _dtype_of(kind) for kind in arrays} | ({"tokens": dtype} if dtype else {})
        partial = {kind: self._file(f"{kind}-partial") for kind in dtypes}
        try:
            with contextlib.ExitStack() as stack:
                streams = {kind: stack.enter_context(partial[kind].open("wb")) for kind in dtypes}
                for block in blocks:
                    for kind, values in block.items():
                        streams[kind].write(values.astype(dtypes[kind]).data)
                for stream in streams.values():
                    stream.flush()
                    os.fsync(stream.fileno())
            self._record.unlink(missing_ok=True)
            files = {kind: file.replace(self._file(kind)) for kind, file in partial.items()}
        finally:
            for file in partial.values():
                file.unlink(missing_ok=True)
        files.pop("tokens", None)
        self._arrays = {
            kind: [_change_stamp(x, [x]), _content_digest(x)] for kind, x in files.items()
        }

    def array(self, kind: str) -> NDArray[Any]:
        return np.asarray(np.memmap(self._file(kind), _dtype_of(kind), mode="r"))

    def digest(self, *kinds: str) -> str:
        return " ".join(self._arrays[kind][1] for kind in kinds)

    def _file(self, kind: str) -> Path:
        return self.tokens.with_suffix(f".{kind}")

    def _tokens_stamp(self) -> str | None:
        return _change_stamp(self.tokens, [self.tokens]) if self.tokens.exists() else None

    def _state(self) -> list[Any]:
        return [self._change_stamp, self.tokens.stat().st_size if self.tokens.exists() else None]


def _dtype_of(kind: str) -> str:
    return ARRAYS[kind.partition("-")[0]]


def _change_stamp(source: Path, files: list[Path]) -> str:
    """Changes when the files do. Small ones are hashed, since coarse file times miss edits."""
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
