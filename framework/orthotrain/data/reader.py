"""From a path to its files, and from files to their tokens by way of the cache."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from orthotrain.batch import Batch
from orthotrain.config import DataConfig
from orthotrain.data.cache import CacheEntry
from orthotrain.data.corpus import FINGERPRINT_PREFIX, Corpus, Examples, Part
from orthotrain.data.examples import DataFiles, DataSource, example_blocks
from orthotrain.data.folders import (
    corpus_files,
    describe_files,
    splits_by_name,
    splits_named,
    without_copies,
    without_descriptions,
)
from orthotrain.data.formats import (
    TOKENS,
    Advance,
    Document,
    format_of,
    has_rows,
    read_documents,
    refuse_unreadable,
)
from orthotrain.data.token_files import (
    Shards,
    Summary,
    TokenFile,
    document_starts,
    fits_nanogpt_table,
    nanogpt_characters,
    open_bin,
    open_npy,
    open_raw,
    summarize,
)
from orthotrain.data.tokenizing import DocumentEncoder
from orthotrain.errors import UsageError
from orthotrain.registry import Registry
from orthotrain.system.caches import cache_folder
from orthotrain.system.terminal import byte_progress
from orthotrain.tokenizer import ByteTokenizer, IdTokenizer, Tokenizer

log = logging.getLogger(__name__)

_BATCH_NAMES = "tokens", "targets", "documents", *dir(Batch)
_CONTROL_CHARACTERS = [*range(1, 9), *range(14, 27)]  # rare in real text


@dataclass(frozen=True)
class Reader:
    """The rules by which paths become tokens, with one tokenizer and one set of `data` settings."""

    config: DataConfig
    tokenizer: Tokenizer
    registry: Registry
    today: date  # on which the run began
    release: ClassVar[str | None] = None  # whose rules these are, if they are older ones
    encoder: ClassVar[type[DocumentEncoder]] = DocumentEncoder

    def train_and_val_files(self, path: Path, held_out: set[Path]) -> tuple[list[Path], list[Path]]:
        """The files of one of `data.path`, without those that `data.val_path` has `held_out`."""
        files = corpus_files(path, f"data.path={path}")
        left = [file for file in files if not held_out or file.resolve() not in held_out]
        by_name = self.config.splits_by_name and path.is_dir()
        split = splits_by_name(path, left) if by_name else dict.fromkeys(left, "train")
        train, val, test = ([x for x in left if split[x] == to] for to in ("train", "val", "test"))
        if test:
            log.info("Leaving out %s, as test data.", describe_files(test))
        if path.is_dir():  # of two copies, the one that is held out stays
            kept = set(without_copies([*sorted(held_out), *val, *train]))
            train, val = [x for x in train if x in kept], without_copies(val)
        if not train:
            raise UsageError(
                f"data.path={path} leaves nothing to train on: {describe_files(files)} is held "
                "out, by its name, by data.val_path or as a copy of such a file.\n"
                "Add other files, or if the names mean nothing, set data.splits_by_name=false."
            )
        return train, val

    def val_files(self, path: Path) -> list[Path]:
        """The files of `data.val_path`. Of a folder with training files too, only the val files."""
        files = corpus_files(path, f"data.val_path={path}")
        has_train = any("train" in splits_named(x.relative_to(path), titles=False) for x in files)
        if not (has_train and self.config.splits_by_name):
            return without_copies(files)
        if val := [file for file, split in splits_by_name(path, files).items() if split == "val"]:
            return without_copies(val)
        raise UsageError(
            f"data.val_path={path} has training files and no val file.\n"
            "Name the file to validate on, or set data.splits_by_name=false for all of them."
        )

    def tokenizer_for_ids(self, corpus: Corpus) -> Tokenizer:
        """Ids that came with no tokenizer are shown as text only if they look like its bytes."""
        size = max(ByteTokenizer.vocab_size, *(part.summary.largest + 1 for part in corpus.parts))
        controls = np.isin(np.asarray(corpus.parts[0].tokens[:4096]), _CONTROL_CHARACTERS).mean()
        if tables := _nanogpt_tables(corpus):
            log.info("Prompts and samples are ids, since %s is a pickle.", tables[0])
        is_bytes = not tables and size == ByteTokenizer.vocab_size and controls < 0.05
        characters = nanogpt_characters(tables[0]) if tables else ""
        return ByteTokenizer() if is_bytes else IdTokenizer(size, characters)

    def check(self, corpus: Corpus) -> Corpus:
        """The corpus, unless its tokenizer loses some of its text or didn't make its ids."""
        for dropped in filter(None, (part.summary.dropped for part in corpus.parts)):
            if not self.config.drop_characters:
                raise UsageError(
                    f"{dropped}\nUse another tokenizer, or to leave them out, set "
                    "data.drop_characters=true (for eval, --drop-characters)."
                )
            log.warning("%s They are left out.", dropped)
        for table in _nanogpt_tables(corpus):
            if not fits_nanogpt_table(table, corpus.tokenizer):
                raise UsageError(
                    f"The ids beside {table} were made with that table, and mean other things to "
                    "this model.\nUse the text that they were made from."
                )
        return corpus

    def claimed(self, files: list[Path], field: str | None) -> tuple[DataSource, DataFiles] | None:
        """The data source of the plugin that claims these files, and what it is given."""
        paths, encoding = without_descriptions(files), self.config.encoding
        given = DataFiles(paths, self.tokenizer, field, encoding, self.today, self.release)
        source = self.registry.first_answer("orthotrain_data_source", DataSource, files=given)
        return None if source is None else (source, given)

    def read(
        self, path: Path, files: list[Path], field: str | None, split: str | None = None
    ) -> Part:
        """The tokens of `files`, which are `path` or under it. `split` labels a subset of them."""
        if claimed := self.claimed(files, field):
            return self._read_examples(path, *claimed, split)
        self._refuse_unreadable(files)
        if field not in (None, "text") and not any(map(has_rows, files)):
            log.warning("data.field=%s has no effect on %s, which has no rows.", field, files[0])
        if format_of(files[0]) in TOKENS:
            return self._read_tokens(path, files, split)
        return self._read_text(path, files, field or "text", split)

    def help_topics(self) -> Part:
        from pydoc_data.topics import topics

        name, encoder = "Python's help topics (data.path is unset)", self.encoder(self.tokenizer)
        documents = [(Path(topic), [topics[topic]]) for topic in sorted(topics)]
        blocks = list(encoder.blocks(documents))
        tokens, starts = (
            np.concatenate([x[kind] for x in blocks]) for kind in ("tokens", "starts")
        )
        digest = hashlib.sha256(tokens.astype("<u4").data).hexdigest()
        part = Part(
            name,
            tokens,
            Summary(int(tokens.max()), digest, dropped=_describe_dropped(name, encoder.dropped)),
        )
        if not self.config.document_masks:
            return part
        return replace(
            part, starts=starts, documents_digest=hashlib.sha256(starts.data).hexdigest()
        )

    def _refuse_unreadable(self, files: list[Path]) -> None:
        for file in files:
            refuse_unreadable(file)

    def _documents(self, file: Path, field: str, advance: Advance) -> Iterator[Document]:
        return read_documents(file, self.config.encoding, field, advance)

    def _read_text(self, path: Path, files: list[Path], field: str, split: str | None) -> Part:
        name, encoder = describe_files(files) if split else str(path), self.encoder(self.tokenizer)
        entry = CacheEntry(self._cache, path, files, self._recipe(field, split))
        masks = self.config.document_masks
        with entry.locked():
            if not (summary := entry.load_summary(self._dtype, ["starts"] if masks else [])):
                with _tokenizing(path, files) as advance:
                    documents = (
                        (file, document)
                        for file in files
                        for document in self._documents(file, field, advance)
                    )
                    entry.write(encoder.blocks(documents), ["starts"], self._dtype)
                summary = self._finish(entry, name, encoder.dropped)
            part = Part(name, open_raw(entry.tokens, self._dtype).mapped(), summary)
            return _with_starts(part, entry) if masks else part

    def _read_examples(
        self, path: Path, source: DataSource, files: DataFiles, split: str | None
    ) -> Part:
        name = describe_files(files.paths) if split else str(path)
        if taken := [x for x in source.tensors if not x.isidentifier() or x in _BATCH_NAMES]:
            raise UsageError(
                f"{type(source).__name__} can't call a tensor {taken[0]!r}. Rename it."
            )
        today = files.date if source.is_dated else None
        recipe = [*self._recipe(files.field or "text", split), *source.cache_key(self.tokenizer)]
        entry = CacheEntry(self._cache, path, files.paths, recipe, version=str(today or ""))
        further = {tensor: f"tensor-{tensor}" for tensor in source.tensors}
        learned = "starts", "counted", *further.values()
        with entry.locked():
            if not (summary := entry.load_summary(self._dtype, [*learned, "places"])):
                with _tokenizing(path, files.paths) as advance:
                    blocks = example_blocks(source, replace(files, advance=advance))
                    entry.write(blocks, [*learned, "places"], self._dtype)
                summary = self._finish(entry, name, Counter(source.dropped), source.stop_ids)
            tokens = np.asarray(open_raw(entry.tokens, self._dtype).mapped())
            counted, bounds, places = map(entry.array, ("counted", "starts", "places"))
            tensors = {tensor: entry.array(kind) for tensor, kind in further.items()}
        examples = Examples(tokens, counted, bounds, places, files.paths, tensors)
        digest = entry.digest(*learned)
        return Part(name, tokens, summary, examples=examples, documents_digest=digest, today=today)

    def _finish(
        self, entry: CacheEntry, name: str, dropped: Counter[str], stop_ids: Sequence[int] = ()
    ) -> Summary:
        """Summarize the tokens just written."""
        lost = _describe_dropped(name, dropped)
        if entry.tokens.stat().st_size == 0:
            raise UsageError(lost or f"{name} is empty: it holds no text.")
        cached = open_raw(entry.tokens, self._dtype)
        largest, digest, *_ = summarize([cached])
        summary = Summary(largest, digest, dropped=lost, stop_ids=[int(x) for x in stop_ids])
        entry.save_summary(summary)
        log.info("Tokenized %s: %s tokens, cached in %s", name, f"{cached.count:,}", entry.tokens)
        return summary

    @property
    def _cache(self) -> Path:
        return cache_folder(self.config.cache_dir)

    @property
    def _dtype(self) -> str:
        return np.min_scalar_type(self.tokenizer.vocab_size - 1).newbyteorder("<").str

    @property
    def _bin_dtype(self) -> str:
        return "uint16" if self.tokenizer.vocab_size <= 1 << 16 else "uint32"

    def _recipe(self, field: str, split: str | None) -> list[Any]:
        """All that decides a text's tokens, as a cache key."""
        tokenizer = self.tokenizer
        splits_special = tokenizer.settings().get("split_special_tokens")
        encoding = [tokenizer.definition(), tokenizer.end, splits_special]
        return [FINGERPRINT_PREFIX, self.config.encoding, field, split, *encoding]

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
        part = Part(
            describe_files(paths),
            tokens,
            summary,
            is_text=False,
            folder=paths[0].parent,
            mapped=mapped,
        )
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
        return open_bin(file, self.config.bin_dtype, self._bin_dtype)


def _nanogpt_tables(corpus: Corpus) -> list[Path]:
    """The meta.pkl beside each folder of token files, where nanoGPT numbers its characters."""
    tables = (part.folder / "meta.pkl" for part in corpus.parts if part.folder)
    return [table for table in tables if table.is_file()]


def _tokenizing(path: Path, files: list[Path]) -> AbstractContextManager[Advance]:
    return byte_progress(f"Tokenizing {path.name}", sum(file.stat().st_size for file in files))


def _with_starts(part: Part, entry: CacheEntry) -> Part:
    return replace(part, starts=entry.array("starts"), documents_digest=entry.digest("starts"))


def _has_header(file: TokenFile) -> bool:
    return file.offset > 0 and format_of(file.path) == ".bin"


def _describe_dropped(name: str, dropped: Counter[str]) -> str:
    if not dropped:
        return ""
    commonest = ", ".join(f"{one!a} ({count:,})" for one, count in dropped.most_common(5))
    return (
        f"The tokenizer has no token for {dropped.total():,} characters of {name}, and no unknown "
        f"token. The commonest are {commonest}."
    )
