"""From a list of files to their tokens, by way of the cache."""

import hashlib
import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from orthotrain.config import DataConfig
from orthotrain.data.cache import Entry, cache_folder
from orthotrain.data.corpus import Part
from orthotrain.data.folders import listed
from orthotrain.data.formats import (
    JSON_LINES,
    PARQUET,
    TOKENS,
    format_of,
    refuse_by_content,
    refuse_by_name,
)
from orthotrain.data.progress import byte_progress
from orthotrain.data.streaming import tokenize
from orthotrain.data.text import first_bytes, read_documents
from orthotrain.data.token_files import (
    Shards,
    Summary,
    TokenFile,
    open_bare,
    open_bin,
    open_npy,
    summarize,
)
from orthotrain.errors import UsageError
from orthotrain.tokenizer import ByteTokenizer, Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reader:
    """Reads files in one way.

    `as_released` keeps the ids of a run that release 0.1.0 began. It reads a header as ids and a
    table as text, and gives a document a start and an end token even if it has them.
    """

    config: DataConfig
    tokenizer: Tokenizer
    as_released: bool = False

    def read(self, path: Path, files: list[Path], field: str, split: str | None = None) -> Part:
        """The tokens of `files`, which are `path` or lie under it. `split` names a part of it."""
        for file in () if self.as_released else files:
            refuse_by_name(file)
        if field != "text" and not any(format_of(x) in (*JSON_LINES, *PARQUET) for x in files):
            log.warning("data.field=%s has no effect on %s, which has no rows.", field, files[0])
        if format_of(files[0]) in TOKENS:
            return self._tokens(path, files, split)
        part = self._text(path, files, field, split)
        if part.summary.warning:
            log.warning("%s", part.summary.warning)
        return part

    def help_topics(self) -> Part:
        from pydoc_data.topics import topics

        name, dropped = "Python's help topics (data.path is unset)", Counter[str]()
        documents = [(Path(topic), [topics[topic]]) for topic in sorted(topics)]
        tokens = np.concatenate(list(tokenize(documents, self.tokenizer, dropped=dropped)))
        if dropped:
            log.warning("%s", _dropped_warning(name, dropped))
        digest = hashlib.sha256(tokens.astype("<u4").data).hexdigest()
        return Part(name, tokens, Summary(int(tokens.max()), digest))

    def _text(self, path: Path, files: list[Path], field: str, split: str | None) -> Part:
        tokenizer, name = self.tokenizer, listed(files) if split else str(path)
        dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<").str
        for file in () if self.as_released else files:
            if format_of(file) not in PARQUET:
                refuse_by_content(file, first_bytes(file))
        entry = Entry(cache_folder(self.config.cache_dir), path, files, self._recipe(field, split))
        with entry.locked():
            if summary := entry.recall(dtype):
                return Part(name, open_bare(entry.tokens, dtype).mapped(), summary)
            size, dropped = sum(file.stat().st_size for file in files), Counter[str]()
            with byte_progress(f"Tokenizing {path.name}", size) as advance:
                documents = read_documents(files, self.config.encoding, field, advance)
                blocks = tokenize(
                    documents, tokenizer, dropped=dropped, as_released=self.as_released
                )
                entry.write_tokens(blocks, dtype)
            warning = _dropped_warning(name, dropped) if dropped else ""
            if entry.tokens.stat().st_size == 0:
                raise UsageError(warning or f"{name} is empty: it holds no text.")
            cached = open_bare(entry.tokens, dtype)
            entry.remember(summary := summarize([cached])._replace(warning=warning))
            tokens = cached.mapped()
        log.info("Tokenized %s: %s tokens, cached in %s", name, f"{len(tokens):,}", entry.tokens)
        return Part(name, tokens, summary)

    def _recipe(self, field: str, split: str | None) -> list[Any]:
        """All that decides a text's tokens. Where 0.1.0 gave the same ones, its entry is found."""
        tokenizer = self.tokenizer
        later = {
            "field": field != "text" and [field],
            "split": split,
            "rules_after_0.1.0": not self.as_released and not isinstance(tokenizer, ByteTokenizer),
            "split_special_tokens": tokenizer.settings().get("split_special_tokens"),
        }
        in_use = [[key, value] for key, value in later.items() if value]
        return [self.config.encoding, tokenizer.definition(), tokenizer.end, *in_use]

    def _tokens(self, path: Path, paths: list[Path], split: str | None) -> Part:
        files = [self._open(one) for one in paths]
        types = [file.dtype.str + " after a header" * _has_header(file) for file in files]
        # A file's entry is the same whether it is named itself or through its folder.
        place, recipe = (paths[0], types[0]) if len(files) == 1 else (path, [types, split])
        entry = Entry(cache_folder(self.config.cache_dir), place, paths, recipe)
        with entry.locked():
            if not (summary := entry.recall()):
                entry.remember(summary := summarize(files))
        tokens = files[0].mapped() if len(files) == 1 else Shards.of(files)
        return Part(listed(paths), tokens, summary, is_text=False)

    def _open(self, file: Path) -> TokenFile:
        if format_of(file) == ".npy":
            return open_npy(file)
        named = self.config.bin_dtype
        assumed = "uint16" if self.tokenizer.vocab_size <= 1 << 16 else "uint32"
        if self.as_released:
            return open_bare(file, named or assumed)
        return open_bin(file, named, assumed)


def _has_header(file: TokenFile) -> bool:
    return file.offset > 0 and format_of(file.path) == ".bin"


def _dropped_warning(name: str, dropped: Counter[str]) -> str:
    commonest = ", ".join(f"{one!a} ({count:,})" for one, count in dropped.most_common(5))
    return (
        f"The tokenizer has no token for {dropped.total():,} characters of {name}, and no unknown "
        f"token, so they are left out. The commonest are {commonest}."
    )
