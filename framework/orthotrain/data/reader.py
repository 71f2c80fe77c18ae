"""From a path to its files, and from files to their tokens by way of the cache."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from orthotrain.config import DataConfig
from orthotrain.data.cache import Arrays, CacheEntry
from orthotrain.data.corpus import Corpus, Examples, Part
from orthotrain.data.examples import DataFiles, DataSource, example_blocks, example_dtypes
from orthotrain.data.formats import TEXT, Advance, DataFile, DataFolder, DataFormat
from orthotrain.data.token_files import Shards, Summary, document_starts, summarize
from orthotrain.data.tokenizing import DocumentEncoder
from orthotrain.errors import UsageError
from orthotrain.registry import Registry
from orthotrain.system.caches import cache_folder
from orthotrain.system.terminal import byte_progress
from orthotrain.tokenizer import ByteTokenizer, IdTokenizer, Tokenizer

log = logging.getLogger(__name__)


_CONTROL_CHARACTERS = [*range(1, 9), *range(14, 27)]  # rare in real text
_STARTS = {"starts": "<i8"}  # the first token of each document


@dataclass(frozen=True)
class Reader:
    """The rules by which paths become tokens, with one tokenizer and one set of `data` settings."""

    config: DataConfig
    tokenizer: Tokenizer
    registry: Registry
    today: date  # on which the run began
    release: ClassVar[str | None] = None  # whose rules these are, if they are older ones
    encoder: ClassVar[type[DocumentEncoder]] = DocumentEncoder

    def __post_init__(self) -> None:
        if not any(one.implements("orthotrain_data_folder") for one in self.registry.plugins):
            lacking = "No plugin reads data formats, so rows would pass for text. Install again."
            raise self.registry.not_found(lacking)

    def file_at(self, path: Path) -> DataFile:
        """A file that no plugin knows is plain text."""
        found, compression = self._format(path), None
        if found.unpack:
            found, compression = self._format(path.with_suffix("")), found
        settings = self.config.encoding, self.config.bin_dtype, self.tokenizer.vocab_size
        return DataFile(path, found, compression, *settings)

    def _format(self, path: Path) -> DataFormat:
        hook = "orthotrain_data_format"
        found = self.registry.first_answer(hook, DataFormat, path=path, release=self.release)
        return found or TEXT

    def divide(
        self, path: Path, setting: str, held_out: set[Path]
    ) -> tuple[list[DataFile], list[DataFile]]:
        """The files to train on, and those to validate on. Only `data.path` has the former."""
        trains, files = setting == "data.path", [self.file_at(path)]
        if path.is_dir():
            by_name = self.config.splits_by_name and setting != "--data"
            folder = DataFolder(path, setting, self.file_at, held_out, by_name, self.release)
            train, val = self.registry.first_answer("orthotrain_data_folder", tuple, folder=folder)
        elif path.is_file():
            train, val = (files, []) if trains else ([], files)
        else:
            raise UsageError(f"{path} is missing, or is a broken link, a pipe or a device.")
        train = [file for file in train if not held_out or file.path.resolve() not in held_out]
        if trains and not train:
            raise UsageError(
                f"data.path={path} leaves nothing to train on: all of it is held out, by its name, "
                "by data.val_path or as a copy of such a file.\n"
                "Add other files, or if the names mean nothing, set data.splits_by_name=false."
            )
        return train, val

    def tokenizer_for_ids(self, corpus: Corpus) -> Tokenizer:
        """Ids that came with no tokenizer are shown as text only if they look like its bytes."""
        size = max(ByteTokenizer.vocab_size, *(part.summary.largest + 1 for part in corpus.parts))
        controls = np.isin(np.asarray(corpus.parts[0].tokens[:4096]), _CONTROL_CHARACTERS).mean()
        if table := next(filter(None, (part.table for part in corpus.parts)), None):
            log.info("Prompts and samples are ids, since %s is no tokenizer.", table.path)
            return IdTokenizer(size, table.characters)
        is_bytes = size == ByteTokenizer.vocab_size and controls < 0.05
        return ByteTokenizer() if is_bytes else IdTokenizer(size)

    def check(self, corpus: Corpus) -> Corpus:
        """The corpus, unless its tokenizer loses some of its text or didn't make its ids."""
        for dropped in filter(None, (part.summary.dropped for part in corpus.parts)):
            if not self.config.drop_characters:
                raise UsageError(
                    f"{dropped}\nUse another tokenizer, or to leave them out, set "
                    "data.drop_characters=true (for eval, --drop-characters)."
                )
            log.warning("%s They are left out.", dropped)
        for table in filter(None, (part.table for part in corpus.parts)):
            if not table.fits(corpus.tokenizer):
                raise UsageError(
                    f"The ids beside {table.path} were made with that table, and mean other things "
                    "to this model.\nUse the text that they were made from."
                )
        return corpus

    def claimed(
        self, files: list[DataFile], field: str | None
    ) -> tuple[DataSource, DataFiles] | None:
        """The data source of the plugin that claims these files, and what it is given."""
        by_path = {x.path: x for x in [x for x in files if not x.is_description] or files}
        settings = self.tokenizer, field, self.config.encoding, self.today, self.release
        given = DataFiles(list(by_path), by_path, *settings)
        source = self.registry.first_answer("orthotrain_data_source", DataSource, files=given)
        return None if source is None else (source, given)

    def read(
        self, path: Path, files: list[DataFile], field: str | None, split: str | None = None
    ) -> Part:
        """The tokens of `files`, which are `path` or under it. `split` labels a subset of them."""
        if claimed := self.claimed(files, field):
            return self._read_examples(path, *claimed, split)
        for file in files:
            file.refuse_unreadable()
        if field not in (None, "text") and not any(file.format.rows for file in files):
            log.warning("data.field=%s has no effect on %s, which has no rows.", field, files[0])
        if all(file.format.tokens for file in files):
            return self._read_tokens(path, files, split)
        return self._read_text(path, files, field or "text", split)

    def help_topics(self) -> Part:
        from pydoc_data.topics import topics

        name, encoder = "Python's help topics (data.path is unset)", self.encoder(self.tokenizer)
        blocks = list(encoder.blocks((DataFile(Path(x)), [topics[x]]) for x in sorted(topics)))
        tokens, starts = (np.concatenate([x[k] for x in blocks]) for k in ("tokens", "starts"))
        digest = hashlib.sha256(tokens.astype("<u4").data).hexdigest()
        summary = Summary(int(tokens.max()), digest, dropped=_describe_dropped(name, encoder))
        part = Part(name, tokens, summary)
        return self._with_documents(part, starts, hashlib.sha256(starts.data).hexdigest())

    def _with_documents(self, part: Part, starts: Any, digest: str) -> Part:
        if not self.config.document_masks:
            return part
        return replace(part, starts=np.asarray(starts), documents_digest=digest)

    def _read_text(self, path: Path, files: list[DataFile], field: str, split: str | None) -> Part:
        encoder = self.encoder(self.tokenizer)

        def blocks(advance: Advance) -> Iterator[Arrays]:
            watched = (replace(file, advance=advance) for file in files)
            return encoder.blocks((x, text) for x in watched for text in x.documents(field))

        part, arrays, digests = self._tokenized(path, files, split, field, _STARTS, blocks, encoder)
        return self._with_documents(part, arrays["starts"], digests["starts"])

    def _read_examples(
        self, path: Path, source: DataSource, given: DataFiles, split: str | None
    ) -> Part:
        def blocks(advance: Advance) -> Iterator[Arrays]:
            return example_blocks(source, replace(given, advance=advance))

        files, dtypes = list(given.by_path.values()), example_dtypes(source)
        key = [given.field or "text", *source.cache_key(self.tokenizer)]
        part, maps, digests = self._tokenized(path, files, split, key, dtypes, blocks, source)
        arrays = {kind: np.asarray(x) for kind, x in maps.items()}
        tokens, counted, bounds = arrays["tokens"], arrays["counted"], arrays["starts"]
        tensors = {name: arrays[f"tensor-{name}"] for name in source.tensors}
        return replace(
            part,
            tokens=tokens,
            examples=Examples(tokens, counted, bounds, arrays["places"], files, tensors),
            documents_digest=" ".join(digests[kind] for kind in dtypes if kind != "places"),
            today=self.today if source.is_dated else None,
        )

    def _tokenized(
        self,
        path: Path,
        files: list[DataFile],
        split: str | None,
        key: Any,
        dtypes: dict[str, str],
        blocks: Callable[[Advance], Iterator[Arrays]],
        maker: DocumentEncoder | DataSource,
    ) -> tuple[Part, Arrays, dict[str, str]]:
        """The tokens that `maker` gives as `blocks`, with the other arrays and their digests."""
        name, tokenizer = DataFile.describe(files) if split else str(path), self.tokenizer
        formats = sorted({x.name for one in files for x in (one.format, one.compression) if x})
        definition = hashlib.sha256(tokenizer.definition_file).hexdigest()
        recipe = [self.release, formats, self.config.encoding, split, key, definition]
        recipe += [tokenizer.end, tokenizer.settings().get("split_special_tokens")]
        dtypes = dtypes | {"tokens": np.min_scalar_type(tokenizer.vocab_size - 1).str}
        version = str(self.today) if maker.is_dated else ""
        entry = CacheEntry(self._cache, path, [x.path for x in files], recipe, dtypes, version)

        def make() -> Summary:
            size = sum(file.path.stat().st_size for file in files)
            with byte_progress(f"Tokenizing {path.name}", size) as advance:
                entry.write(blocks(advance))
            lost, cached = _describe_dropped(name, maker), entry.paths["tokens"]
            if not (count := cached.stat().st_size // np.dtype(dtypes["tokens"]).itemsize):
                raise UsageError(lost or f"{name} is empty: it holds no text.")
            log.info("Tokenized %s: %s tokens, cached in %s", name, f"{count:,}", cached)
            stop_ids = [int(token) for token in maker.stop_ids]
            return entry.summarize_tokens()._replace(dropped=lost, stop_ids=stop_ids)

        summary, arrays = entry.open(make)
        return Part(name, arrays["tokens"], summary), arrays, entry.digests

    @property
    def _cache(self) -> Path:
        return cache_folder(self.config.cache_dir)

    def _read_tokens(self, path: Path, sources: list[DataFile], split: str | None) -> Part:
        files = [one.format.tokens(one) for one in sources if one.format.tokens]
        paths, layout = [x.path for x in sources], [(x.dtype.str, x.offset) for x in files]
        # A file's entry is the same whether it is named itself or through its folder.
        place, mapped = (paths[0], files[0]) if len(files) == 1 else (path, None)
        recipe = [layout, None if mapped else split]
        entry = CacheEntry(self._cache, place, paths, recipe, {})
        summary, _ = entry.open(lambda: summarize(files))
        name, tokens = DataFile.describe(paths), mapped.mapped() if mapped else Shards.of(files)
        part = Part(name, tokens, summary, is_text=False, table=files[0].table, mapped=mapped)
        if not self.config.bin_dtype and (bare := [file for file in files if not file.offset]):
            names, largest = DataFile.describe([file.path for file in bare]), summary.largest
            read_as = f"{names} as {bare[0].dtype} ids, of which the largest is {largest:,}"
            log.info("Reading %s. For another type, set data.bin_dtype.", read_as)
        if not self.config.document_masks:
            return part

        end, start = self.tokenizer.end, next(iter(self.tokenizer.start), None)
        if end is None:
            raise UsageError(
                f"data.document_masks=true can't find the documents of {part.name}: in token files "
                "an end token separates them, and the tokenizer has none.\nName the data.tokenizer "
                "that made these ids, or set data.document_masks=false."
            )
        entry = CacheEntry(self._cache, place, paths, [recipe, "starts", end, start], _STARTS)

        def find_starts() -> Summary:
            entry.write({"starts": x} for x in document_starts(files, end, start))
            return summary

        _, arrays = entry.open(find_starts)
        return self._with_documents(part, arrays["starts"], entry.digests["starts"])


def _describe_dropped(name: str, maker: DocumentEncoder | DataSource) -> str:
    if not (dropped := Counter(maker.dropped)):
        return ""
    commonest = ", ".join(f"{one!a} ({count:,})" for one, count in dropped.most_common(5))
    return (
        f"The tokenizer has no token for {dropped.total():,} characters of {name}, and no unknown "
        f"token. The commonest are {commonest}."
    )
