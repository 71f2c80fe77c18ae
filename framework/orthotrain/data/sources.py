"""From the `data` settings to a corpus: what is trained on, and what is held out."""

import logging
import os
from dataclasses import replace
from datetime import date
from pathlib import Path

from orthotrain.config import DataConfig
from orthotrain.data.corpus import Corpus, Part, Source
from orthotrain.data.formats import DataFile
from orthotrain.data.migration import reader_for
from orthotrain.data.reader import Reader
from orthotrain.errors import UsageError
from orthotrain.registry import Registry, default_registry
from orthotrain.system.extras import MissingExtra
from orthotrain.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer

log = logging.getLogger(__name__)


def load_corpus(
    config: DataConfig,
    tokenizer: Tokenizer | None = None,
    *,
    resuming: str | None = None,
    registry: Registry | None = None,
) -> Corpus:
    """The corpus that `config` names. Text is tokenized on first use, and then cached.

    `tokenizer` replaces `data.tokenizer`. `resuming` is the corpus fingerprint of the run being
    resumed, so that its files are read by the same rules as before.
    """
    is_given = tokenizer is not None
    try:
        paths = [_existing_path("data.path", one) for one in config.for_each_source("path")]
        val_paths = [
            _existing_path("data.val_path", one) for one in config.for_each_source("val_path")
        ]
        tokenizer = tokenizer or _named_tokenizer(config.tokenizer, registry)
        began = (resuming or "").partition("@")[2]
        today = date.fromisoformat(began) if began else date.today()
        reader = reader_for(resuming)(config, tokenizer, registry or default_registry(), today)
        train, val, parts = _read_sources(reader, paths, val_paths)
    except OSError as error:
        where = error.filename or config.path
        raise UsageError(f"{where} can't be read: {error.strerror}.") from error

    corpus = Corpus(tokenizer, train, val, parts)
    is_default = not is_given and isinstance(tokenizer, ByteTokenizer)
    if is_default and not any(part.is_text for part in parts):
        corpus = replace(corpus, tokenizer=reader.tokenizer_for_ids(corpus))
    setting = "the model's tokenizer" if is_given else f"data.tokenizer={config.tokenizer}"
    remedy = "Name the tokenizer that made these ids, and check data.bin_dtype for a .bin."
    corpus.check_vocabulary(corpus.vocab_size, setting, remedy)
    return reader.check(corpus)


def load_held_out(config: DataConfig, tokenizer: Tokenizer) -> Corpus:
    """All of `data.path` as held-out tokens, whatever its files are called."""
    path = _existing_path("--data", config.path)
    assert path is not None
    reader = Reader(config, tokenizer, default_registry(), date.today())
    try:
        _, files = reader.divide(path, "--data", set())
        part = reader.read(path, files, config.field)
    except OSError as error:
        raise UsageError(f"{error.filename or path} can't be read: {error.strerror}.") from error
    if len(part.tokens) < 2:
        raise UsageError(f"{path} is too short: a loss needs 2 tokens or more.")
    return reader.check(Corpus(tokenizer, [], [part.source(path.name, 1)], [part]))


def _read_sources(
    reader: Reader, paths: list[Path | None], val_paths: list[Path | None]
) -> tuple[list[Source], list[Source], list[Part]]:
    """A source holds out `data.val_path`, or else its own val files, or else its last tenth."""
    config = reader.config
    val_files = {path: reader.divide(path, "data.val_path", set())[1] for path in val_paths if path}
    held_out = {file.path.resolve() for files in val_files.values() for file in files}
    one_val_for_all = isinstance(config.val_path, str)
    fields = config.for_each_source("field")
    divided = {path: reader.divide(path, "data.path", held_out) for path in paths if path}
    if not config.document_masks and any(
        files and reader.claimed(files, field)
        for path, val_path, field in zip(paths, val_paths, fields, strict=True)
        for files in [*(divided[path] if path else ()), val_files[val_path] if val_path else []]
    ):
        log.info("The corpus has conversations, so data.document_masks is on.")
        reader = replace(reader, config=replace(config, document_masks=True))
    train: list[Source] = []
    val: list[Source] = []
    parts: list[Part] = []
    rows = zip(_source_names(paths), paths, val_paths, fields, strict=True)
    for index, (name, path, val_path, field) in enumerate(rows):
        val_part = None
        if path is None:
            part = reader.help_topics()
        else:
            files, own_val = divided[path]
            part = reader.read(path, files, field, "train" if path.is_dir() else None)
            if own_val and val_path:
                log.info("Leaving out %s, since data.val_path is set.", DataFile.describe(own_val))
            elif own_val:
                log.info("Holding out %s.", DataFile.describe(own_val))
                val_part = reader.read(path, own_val, field, "val")
        if val_path and not (one_val_for_all and val):
            split = "val" if val_path.is_dir() else None
            val_part = reader.read(val_path, val_files[val_path], field, split)
        parts += [part, replace(val_part, is_held_out=True)] if val_part else [part]

        size = part.size if val_part or val_path else part.size * 9 // 10
        if part.examples and not size:
            raise UsageError(
                f"{part.name} has only one conversation, which would be held out.\n"
                "Add more, or name held-out data of its own in data.val_path."
            )
        train.append(part.source(name, config.weights[index] if config.weights else None, 0, size))
        if val_part:
            val.append(val_part.source(name, 1))
        elif not val_path:
            val.append(part.source(name, 1, size))
        if part.starts is not None and part.starts.searchsorted(size) < 2:
            log.warning(
                "data.document_masks=true hides nothing in %s, which is one document. Documents "
                "are the rows or files of a corpus, or the text between end tokens.",
                part.name,
            )
    return train, val, parts


def _existing_path(key: str, value: str | None) -> Path | None:
    if value is None:
        return None
    path = Path(os.path.expanduser(value))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if not (value and path.exists()):
        where = f" (looked for {path.absolute()})" if value else ""
        raise UsageError(f"{key}={value} doesn't exist{where}.")
    return path


def _source_names(paths: list[Path | None]) -> list[str]:
    """The shortest ends of the paths that tell them apart, or else their places in the list."""
    parts = [Path(os.path.normpath(path.absolute())).parts if path else ("help",) for path in paths]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["/".join(one[-depth:]) for one in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{number}-{one[-1]}" for number, one in enumerate(parts, start=1)]


def _named_tokenizer(name: str, registry: Registry | None) -> Tokenizer:
    try:
        return load_tokenizer(name, registry=registry)
    except MissingExtra:
        raise
    except UsageError as error:
        raise UsageError(
            f"data.tokenizer={name} can't be loaded: {error}\n"
            "data.tokenizer takes bytes, a tokenizer.json or its folder, or a hub name."
        ) from error
