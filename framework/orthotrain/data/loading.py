"""From the `data` settings to a corpus: what is trained on, and what is held out."""

import logging
import os
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np

from orthotrain.config import DataConfig
from orthotrain.data.corpus import FINGERPRINT_PREFIX, Corpus, Part, Source
from orthotrain.data.folders import (
    corpus_files,
    describe_files,
    sounds_held_out,
    splits_by_name,
    without_descriptions,
)
from orthotrain.data.formats import TOKENS, format_of, has_rows
from orthotrain.data.reading import Reader
from orthotrain.data.templates import template_mentions
from orthotrain.errors import UsageError
from orthotrain.extras import MissingExtra
from orthotrain.tokenizer import ByteTokenizer, IdTokenizer, Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

_CONTROL_CHARACTERS = [*range(1, 9), *range(14, 27)]  # rare in real text


def load_corpus(
    config: DataConfig, tokenizer: Tokenizer | None = None, *, resuming: str | None = None
) -> Corpus:
    """The corpus that `config` names. Text is tokenized on first use, and then cached.

    `tokenizer` replaces `data.tokenizer`. `resuming` is the corpus fingerprint of the run being
    resumed, so that its files are read by the same rules as before.
    """
    legacy_rules = resuming is not None and not resuming.startswith(FINGERPRINT_PREFIX)
    try:
        paths = [_existing_path("data.path", one) for one in config.for_each_source("path")]
        val_paths = [
            _existing_path("data.val_path", one) for one in config.for_each_source("val_path")
        ]
        tokenizer = tokenizer or _named_tokenizer(config.tokenizer)
        reader = Reader(config, tokenizer, legacy_rules, _template_date(tokenizer, resuming))
        train, val, parts = _read_sources(reader, paths, val_paths)
    except OSError as error:
        where = error.filename or config.path
        raise UsageError(f"{where} can't be read: {error.strerror}.") from error

    setting = f"data.tokenizer={config.tokenizer}"
    if isinstance(tokenizer, ByteTokenizer):  # the default, so no tokenizer was named
        if not any(part.is_text for part in parts):
            tokenizer = _tokenizer_for_ids(parts, [path for path in paths if path], legacy_rules)
    elif config.tokenizer == "bytes":  # so the tokenizer came with init_from's model
        setting = "the model's tokenizer"
    today = reader.today if any(part.conversations for part in parts) else None
    corpus = Corpus(tokenizer, train, val, parts, legacy_rules, today)
    remedy = "Name the tokenizer that made these ids, and check data.bin_dtype for a .bin."
    corpus.check_vocabulary(tokenizer.vocab_size, setting, remedy)
    return corpus


def load_held_out(config: DataConfig, tokenizer: Tokenizer) -> Corpus:
    """All of `data.path` as held-out tokens, whatever its files are called."""
    path = _existing_path("--data", config.path)
    assert path is not None
    try:
        files = corpus_files(path, f"--data={path}")
        part = Reader(config, tokenizer, today=_template_date(tokenizer)).read(
            path, files, config.field
        )
    except OSError as error:
        raise UsageError(f"{error.filename or path} can't be read: {error.strerror}.") from error
    if len(part.tokens) < 2:
        raise UsageError(f"{path} is too short: a loss needs 2 tokens or more.")
    return Corpus(tokenizer, [], [part.source(path.name, 1)], [part])


def _read_sources(
    reader: Reader, paths: list[Path | None], val_paths: list[Path | None]
) -> tuple[list[Source], list[Source], list[Part]]:
    """A source holds out `data.val_path`, or else its own val files, or else its last tenth."""
    config = reader.config
    val_files = {path: _val_files(path) for path in val_paths if path}
    held_out = {file.resolve() for files in val_files.values() for file in files}
    one_val_for_all = isinstance(config.val_path, str)
    fields = config.for_each_source("field")
    divided = {
        path: _train_and_val_files(path, held_out, reader.legacy_rules) for path in paths if path
    }
    if not config.document_masks and any(
        reader.holds_conversations(files, field)
        for path, val_path, field in zip(paths, val_paths, fields, strict=True)
        for files in [*(divided[path][:2] if path else ()), val_files[val_path] if val_path else []]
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
            files, own_val, is_whole = divided[path]
            part = reader.read(path, files, field, None if is_whole else "train")
            if own_val and val_path:
                log.info("Leaving out %s, since data.val_path is set.", describe_files(own_val))
            elif own_val:
                log.info("Holding out %s.", describe_files(own_val))
                val_part = reader.read(path, own_val, field, "val")
        if val_path and not (one_val_for_all and val):
            split = "val" if val_path.is_dir() else None
            val_part = reader.read(val_path, val_files[val_path], field, split)
        parts += [part, val_part] if val_part else [part]

        size = part.size if val_part or val_path else part.size * 9 // 10
        if part.conversations and not size:
            raise UsageError(
                f"{part.name} has only one conversation, which would be held out.\n"
                "Add more, or name held-out data of its own in data.val_path."
            )
        source = part.source(name, 1, 0, size)
        source.weight = config.weights[index] if config.weights else max(len(source.tokens), 1)
        train.append(source)
        if val_part:
            val.append(val_part.source(name, 1 if one_val_for_all else source.weight))
        elif not val_path:
            val.append(part.source(name, source.weight, size))
        if part.starts is not None and part.starts.searchsorted(size) < 2:
            log.warning(
                "data.document_masks=true hides nothing in %s, which is one document. Documents "
                "are the rows or files of a corpus, or the text between end tokens.",
                part.name,
            )
    return train, val, parts


def _template_date(tokenizer: Tokenizer, resuming: str | None = None) -> date | None:
    """The date, if the chat template prints it. A resumed run keeps the date that it began on."""
    if not template_mentions(tokenizer, "strftime_now"):
        return None
    began = (resuming or "").partition("@")[2]
    return date.fromisoformat(began) if began else date.today()


def _train_and_val_files(
    path: Path, held_out: set[Path], legacy_rules: bool
) -> tuple[list[Path], list[Path], bool]:
    """A source's training files, its val files, and whether it trains on every file."""
    files = corpus_files(path, f"data.path={path}")
    split = splits_by_name(path, files)
    left = [file for file in files if not held_out or file.resolve() not in held_out]
    train = [file for file in left if split[file] in ("train", None)]
    val, test = ([file for file in left if split[file] == name] for name in ("val", "test"))
    if legacy_rules and format_of(files[0]) not in TOKENS:
        if val or test:
            log.warning(
                "This run began in release 0.1.0, which didn't hold out %s. It goes on as it was.",
                describe_files(val + test),
            )
        return files, [], True
    if test:
        log.info("Leaving out %s, as test data.", describe_files(test))
    if not train:
        raise UsageError(
            f"data.path={path} leaves nothing to train on: {describe_files(files)} is held out, "
            "by its name or by data.val_path.\nAdd other files, or name one in data.path itself."
        )
    if any(has_rows(file) and split[file] == "train" for file in train):
        train = without_descriptions(train)
    if not held_out and (doubtful := [file for file in train if sounds_held_out(path, file)]):
        log.warning(
            "%s is trained on, although its name may mean that it is held out. To hold it out, "
            "name it in data.val_path.",
            describe_files(doubtful),
        )
    return train, val, train == files


def _val_files(path: Path) -> list[Path]:
    """The files of `data.val_path`. If it has both training and val files, only the val files."""
    files = corpus_files(path, f"data.val_path={path}")
    split = splits_by_name(path, files)
    val = [file for file in files if split[file] == "val"]
    return val if val and "train" in split.values() else files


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


def _named_tokenizer(name: str) -> Tokenizer:
    try:
        return load_tokenizer(name)
    except MissingExtra:
        raise
    except UsageError as error:
        raise UsageError(
            f"data.tokenizer={name} can't be loaded: {error}\n"
            "data.tokenizer takes bytes, a tokenizer.json or its folder, or a hub name."
        ) from error


def _tokenizer_for_ids(parts: list[Part], paths: list[Path], legacy_rules: bool) -> Tokenizer:
    """Ids that came with no tokenizer are shown as text only if they look like its bytes."""
    size = max(ByteTokenizer.vocab_size, *(part.summary.largest + 1 for part in parts))
    if legacy_rules:
        return IdTokenizer(size) if size > ByteTokenizer.vocab_size else ByteTokenizer()
    tables = [(path if path.is_dir() else path.parent) / "meta.pkl" for path in paths]
    if table := next((one for one in tables if one.exists()), None):
        log.warning(
            "%s may say what these ids stand for, but it is a pickle, which orthotrain never "
            "loads. Prompts and samples are ids. For text, train on the text file itself.",
            table,
        )
    controls = np.isin(np.asarray(parts[0].tokens[:4096]), _CONTROL_CHARACTERS).mean()
    is_bytes = not table and size == ByteTokenizer.vocab_size and controls < 0.05
    return ByteTokenizer() if is_bytes else IdTokenizer(size)
