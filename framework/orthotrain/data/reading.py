"""From a list of files to their tokens, by way of the cache."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from orthotrain.caches import cache_folder
from orthotrain.config import DataConfig
from orthotrain.data.cache import CacheEntry
from orthotrain.data.conversations import ConversationReader, first_row, is_conversation
from orthotrain.data.corpus import Conversations, Part
from orthotrain.data.folders import describe_files, without_descriptions
from orthotrain.data.formats import (
    PARQUET,
    TOKENS,
    format_of,
    has_rows,
    refuse_by_content,
    refuse_by_name,
)
from orthotrain.data.progress import byte_progress
from orthotrain.data.streaming import tokenize
from orthotrain.data.templates import has_template
from orthotrain.data.text import first_bytes, read_documents
from orthotrain.data.token_files import (
    Shards,
    Summary,
    TokenFile,
    document_starts,
    open_bin,
    open_npy,
    open_raw,
    summarize,
)
from orthotrain.errors import UsageError
from orthotrain.tokenizer import ByteTokenizer, Tokenizer

log = logging.getLogger(__name__)

_CHAT_ARRAYS = "starts", "counted", "places"
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\{ ?"[^"\n]+" ?:')  # after any byte-order mark


@dataclass(frozen=True)
class Reader:
    """Turns files into a `Part`, with one tokenizer and one set of `data` settings.

    `legacy_rules` keeps the ids of a run begun in release 0.1.0. That read llm.c's header as ids
    and a table as text, and added a start and an end token even to a document that had them.
    """

    config: DataConfig
    tokenizer: Tokenizer
    legacy_rules: bool = False
    today: date | None = None  # for a chat template that prints the date

    def holds_conversations(self, files: list[Path], field: str) -> bool:
        """A source's first row decides whether it is chat data."""
        row = {} if self.legacy_rules else first_row(files, self.config.encoding, field)
        return is_conversation(row, field)

    def read(self, path: Path, files: list[Path], field: str, split: str | None = None) -> Part:
        """The tokens of `files`, which are `path` or under it. `split` labels a subset of them."""
        for file in () if self.legacy_rules else files:
            refuse_by_name(file)
        if field != "text" and not any(map(has_rows, files)):
            log.warning("data.field=%s has no effect on %s, which has no rows.", field, files[0])
        if format_of(files[0]) in TOKENS:
            return self._read_tokens(path, files, split)
        if not self.legacy_rules:
            _check_contents(files)
        read = (
            self._read_conversations if self.holds_conversations(files, field) else self._read_text
        )
        part = read(path, files, field, split)
        if part.summary.warning:
            log.warning("%s", part.summary.warning)
        return part

    def help_topics(self) -> Part:
        from pydoc_data.topics import topics

        name, dropped = "Python's help topics (data.path is unset)", Counter[str]()
        documents = [(Path(topic), [topics[topic]]) for topic in sorted(topics)]
        blocks = list(tokenize(documents, self.tokenizer, dropped=dropped))
        tokens, starts = (
            np.concatenate([x[kind] for x in blocks]) for kind in ("tokens", "starts")
        )
        if dropped:
            log.warning("%s", _dropped_warning(name, dropped))
        digest = hashlib.sha256(tokens.astype("<u4").data).hexdigest()
        part = Part(name, tokens, Summary(int(tokens.max()), digest))
        if not self.config.document_masks:
            return part
        return replace(
            part, starts=starts, documents_digest=hashlib.sha256(starts.data).hexdigest()
        )

    def _read_text(self, path: Path, files: list[Path], field: str, split: str | None) -> Part:
        name, dropped = describe_files(files) if split else str(path), Counter[str]()
        if field == "text" and "messages" in first_row(files, self.config.encoding, field):
            log.warning(
                'The rows of %s have both "text" and "messages". The text is read, and all of it '
                "counts in the loss. For the conversations, set data.field=messages.",
                name,
            )
        entry = CacheEntry(self._cache, path, files, self._recipe(field, split))
        masks = self.config.document_masks
        with entry.locked():
            # An entry of release 0.1.0 has no starts, so it can be reused only without masks.
            if not (summary := entry.load_summary(self._dtype, ["starts"] if masks else [])):
                with _tokenizing(path, files) as advance:
                    documents = read_documents(files, self.config.encoding, field, advance)
                    blocks = tokenize(
                        documents, self.tokenizer, dropped=dropped, legacy_rules=self.legacy_rules
                    )
                    entry.write(blocks, ["starts"], self._dtype)
                summary = self._finish(entry, name, dropped)
            part = Part(name, open_raw(entry.tokens, self._dtype).mapped(), summary)
            return _with_starts(part, entry) if masks else part

    def _read_conversations(
        self, path: Path, files: list[Path], field: str, split: str | None
    ) -> Part:
        files, tokenizer = without_descriptions(files), self.tokenizer
        if texts := [file for file in files if not has_rows(file)]:
            raise UsageError(
                f"{describe_files(texts)} is text, in a folder of conversations.\n"
                "Keep one kind in a folder, or mix them with data.path=[a,b]."
            )
        name = describe_files(files) if split else str(path)
        if not has_template(tokenizer):
            log.info("The tokenizer has no chat template, so a completion just follows its prompt.")
        recipe = [*self._recipe(field, split), "conversations", tokenizer.settings()]
        entry = CacheEntry(self._cache, path, files, recipe, version=str(self.today or ""))
        with entry.locked():
            if not (summary := entry.load_summary(self._dtype, _CHAT_ARRAYS)):
                reader = ConversationReader(tokenizer, field, self.today)
                with _tokenizing(path, files) as advance:
                    blocks = reader.blocks(files, self.config.encoding, advance)
                    entry.write(blocks, _CHAT_ARRAYS, self._dtype)
                summary = self._finish(entry, name, reader.dropped, *reader.unused.values())
            tokens = np.asarray(open_raw(entry.tokens, self._dtype).mapped())
            bounds, counted, places = map(entry.array, _CHAT_ARRAYS)
        chats = Conversations(tokens, counted, bounds, places, files)
        documents_digest = entry.digest("starts", "counted")
        return Part(name, tokens, summary, conversations=chats, documents_digest=documents_digest)

    def _finish(
        self, entry: CacheEntry, name: str, dropped: Counter[str], *warnings: str
    ) -> Summary:
        """Summarize the tokens just written. The warnings are saved too, for later runs to log."""
        warning = "\n".join([_dropped_warning(name, dropped), *warnings] if dropped else warnings)
        if entry.tokens.stat().st_size == 0:
            raise UsageError(warning or f"{name} is empty: it holds no text.")
        cached = open_raw(entry.tokens, self._dtype)
        entry.save_summary(summary := summarize([cached])._replace(warning=warning))
        log.info("Tokenized %s: %s tokens, cached in %s", name, f"{cached.count:,}", entry.tokens)
        return summary

    @property
    def _cache(self) -> Path:
        return cache_folder(self.config.cache_dir)

    @property
    def _dtype(self) -> str:
        return np.min_scalar_type(self.tokenizer.vocab_size - 1).newbyteorder("<").str

    def _recipe(self, field: str, split: str | None) -> list[Any]:
        """The settings that decide a text's tokens, as a cache key.

        Settings added since 0.1.0 are left out when unused, so that its entries are still found.
        """
        tokenizer = self.tokenizer
        since_release = {
            "field": field != "text" and [field],
            "split": split,
            "rules_after_0.1.0": not self.legacy_rules and not isinstance(tokenizer, ByteTokenizer),
            "split_special_tokens": tokenizer.settings().get("split_special_tokens"),
        }
        in_use = [[key, value] for key, value in since_release.items() if value]
        return [self.config.encoding, tokenizer.definition(), tokenizer.end, *in_use]

    def _read_tokens(self, path: Path, paths: list[Path], split: str | None) -> Part:
        files = [self._open(one) for one in paths]
        types = [file.dtype.str + " after a header" * _has_header(file) for file in files]
        # A file's entry is the same whether it is named itself or through its folder.
        place, recipe = (paths[0], types[0]) if len(files) == 1 else (path, [types, split])
        entry = CacheEntry(self._cache, place, paths, recipe)
        with entry.locked():
            if not (summary := entry.load_summary()):
                entry.save_summary(summary := summarize(files))
        mapped = files[0] if len(files) == 1 else None
        tokens = mapped.mapped() if mapped else Shards.of(files)
        part = Part(describe_files(paths), tokens, summary, is_text=False, mapped=mapped)
        if not self.config.bin_dtype and (bare := [file for file in files if not file.offset]):
            log.info(
                "Reading %s as %s ids, of which the largest is %s. For another type, set "
                "data.bin_dtype.",
                *(
                    describe_files([file.path for file in bare]),
                    bare[0].dtype.name,
                    f"{summary.largest:,}",
                ),
            )
        if not self.config.document_masks:
            return part

        end, start = self.tokenizer.end, next(iter(self.tokenizer.start), None)
        if end is None:
            raise UsageError(
                f"data.document_masks=true can't find the documents of {part.name}: in token files "
                "an end token separates them, and the tokenizer has none.\nName the data.tokenizer "
                "that made these ids, or set data.document_masks=false."
            )
        entry = CacheEntry(self._cache, place, paths, [recipe, "starts", end, start])
        with entry.locked():
            if not entry.load_summary(arrays=["starts"]):
                entry.write(({"starts": x} for x in document_starts(files, end, start)), ["starts"])
                entry.save_summary(summary)
            return _with_starts(part, entry)

    def _open(self, file: Path) -> TokenFile:
        if format_of(file) == ".npy":
            return open_npy(file)
        named = self.config.bin_dtype
        assumed = "uint16" if self.tokenizer.vocab_size <= 1 << 16 else "uint32"
        if self.legacy_rules:
            return open_raw(file, named or assumed)
        return open_bin(file, named, assumed)


def _check_contents(files: list[Path]) -> None:
    """Refuse or point out the files whose first bytes don't fit their names."""
    like_rows = []
    for file in files:
        if format_of(file) not in PARQUET:
            refuse_by_content(file, head := first_bytes(file))
            if not has_rows(file) and _JSON_OBJECT.match(head):
                like_rows.append(file)
    if like_rows:
        log.warning(
            "%s looks like JSON Lines, but is read as plain text, braces and all. To read its "
            "rows, give it the suffix .jsonl.",
            describe_files(like_rows),
        )


def _tokenizing(path: Path, files: list[Path]) -> AbstractContextManager[Callable[[int], None]]:
    return byte_progress(f"Tokenizing {path.name}", sum(file.stat().st_size for file in files))


def _with_starts(part: Part, entry: CacheEntry) -> Part:
    return replace(part, starts=entry.array("starts"), documents_digest=entry.digest("starts"))


def _has_header(file: TokenFile) -> bool:
    return file.offset > 0 and format_of(file.path) == ".bin"


def _dropped_warning(name: str, dropped: Counter[str]) -> str:
    commonest = ", ".join(f"{one!a} ({count:,})" for one, count in dropped.most_common(5))
    return (
        f"The tokenizer has no token for {dropped.total():,} characters of {name}, and no unknown "
        f"token, so they are left out. The commonest are {commonest}."
    )
