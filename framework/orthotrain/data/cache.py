"""The token cache: keeps a source's tokens until the source changes. Jobs may share it."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from orthotrain.data.token_files import Summary, TokenFile, summarize
from orthotrain.errors import UsageError
from orthotrain.system.disk import lock_on

log = logging.getLogger(__name__)

_VERSION = 3  # raise it when the same source would give other tokens
HASHED_UP_TO = 64 << 20  # bytes; a larger source is known by its files' sizes and times

Arrays = dict[str, NDArray[Any]]  # the next values of some of an entry's arrays, by name


class CacheEntry:
    """The cache's files for one source, read in one way. A changed source replaces them.

    It has a summary, and an array for each name in `dtypes`. `recipe` is the settings that the
    source is read with, and each recipe has its own files. A new `version` overwrites them.
    """

    def __init__(
        self,
        folder: Path,
        source: Path,
        files: list[Path],
        recipe: Any,
        dtypes: dict[str, str],
        version: str = "",
    ) -> None:
        name = _digest([_VERSION, str(source.resolve()), recipe])[:32]
        self.paths = {kind: folder / f"{name}.{kind}" for kind in dtypes}
        self.digests: dict[str, str] = {}  # of each array
        self._record = folder / f"{name}.json"  # written last, so it marks a finished entry
        self._source, self._dtypes = source, dtypes
        self._change_stamp = _change_stamp(source, files) + version

    def open(self, make: Callable[[], Summary]) -> tuple[Summary, Arrays]:
        """Its summary and maps of its arrays. If it is missing or stale, `make` calls `write`."""
        with self._locked():
            if not (summary := self._load()):
                summary = make()
                self.digests = {
                    kind: summary.digest if kind == "tokens" else _content_digest(path)
                    for kind, path in self.paths.items()
                }
                self._save(summary)
            # A map stays valid if its file is replaced.
            return summary, {k: np.memmap(x, self._dtypes[k], "r") for k, x in self.paths.items()}

    def write(self, blocks: Iterable[Arrays]) -> None:
        partial = {kind: Path(f"{path}-partial") for kind, path in self.paths.items()}
        try:
            with contextlib.ExitStack() as stack:
                streams = {kind: stack.enter_context(x.open("wb")) for kind, x in partial.items()}
                for block in blocks:
                    for kind, values in block.items():
                        streams[kind].write(values.astype(self._dtypes[kind]).data)
                for stream in streams.values():
                    stream.flush()
                    os.fsync(stream.fileno())
            self._record.unlink(missing_ok=True)
            for kind, file in partial.items():
                file.replace(self.paths[kind])
        finally:
            for file in partial.values():
                file.unlink(missing_ok=True)

    def summarize_tokens(self) -> Summary:
        return summarize([TokenFile.open(self.paths["tokens"], self._dtypes["tokens"])])

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with contextlib.suppress(OSError):  # taking the lock meets the same error, and reports it
            self._record.parent.mkdir(parents=True, exist_ok=True)
        lock = lock_on(self._record.with_suffix(".lock"))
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
                f"The token cache in {self._record.parent} can't be written: {error.strerror}.\n"
                "Set data.cache_dir to a writable folder with room."
            ) from error
        finally:
            lock.release()

    def _load(self) -> Summary | None:
        try:
            record = json.loads(self._record.read_bytes())
            if record["state"] != self._state():
                return None
            summary, self.digests = Summary(*record["summary"]), dict(record["digests"])
            # A file whose stamp differs was touched or copied here, or else it is damaged.
            for kind in (touched := [k for k, x in self._stamps().items() if x != record[k]]):
                path, is_tokens = self.paths[kind], kind == "tokens"
                digest = self.summarize_tokens().digest if is_tokens else _content_digest(path)
                if digest != self.digests[kind]:
                    log.warning("%s is damaged, so it is made again.", path)
                    return None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        if touched:
            with contextlib.suppress(OSError):  # it only saves the next run this check
                self._save(summary)
        return summary

    def _save(self, summary: Summary) -> None:
        record = {"source": str(self._source.resolve()), "state": self._state(), **self._stamps()}
        self._record.write_text(json.dumps(record | {"summary": summary, "digests": self.digests}))

    def _state(self) -> list[Any]:
        return [self._change_stamp, *(path.stat().st_size for path in self.paths.values())]

    def _stamps(self) -> dict[str, str]:
        return {kind: _change_stamp(path, [path]) for kind, path in self.paths.items()}


def _change_stamp(source: Path, files: list[Path]) -> str:
    """Changes when the files do. Small ones are hashed, since coarse file times miss edits."""
    stats = [file.stat() for file in files]
    marks: list[Any] = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    if sum(stat.st_size for stat in stats) <= HASHED_UP_TO:
        marks = [_content_digest(file) for file in files]
    depth = len(source.parts)
    return _digest([[file.parts[depth:] for file in files], marks])


def _content_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
