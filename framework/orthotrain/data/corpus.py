"""What `data.path` names, as tokens to train on and tokens held out."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orthotrain.config import DataConfig
from orthotrain.data.cache import Entry, cache_folder
from orthotrain.data.progress import byte_progress
from orthotrain.data.streaming import tokenize
from orthotrain.data.text import TOKEN_SUFFIXES, read_documents, text_files
from orthotrain.data.token_files import Summary, map_tokens, refuse_wider_ids, summarize
from orthotrain.errors import UsageError
from orthotrain.tokenizer import ByteTokenizer, IdTokenizer, Tokenizer, Tokens, load_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """The tokens of one source, with what a pass over them found."""

    name: str  # for messages
    tokens: Tokens
    summary: Summary


class Corpus:
    """Holds out `val` if there is one, and else the last tenth of `train`."""

    def __init__(self, tokenizer: Tokenizer, train: Part, val: Part | None = None) -> None:
        self.tokenizer = tokenizer
        self._parts = [train, val] if val else [train]
        self.name = " with ".join(part.name for part in self._parts)
        split = len(train.tokens) if val else len(train.tokens) * 9 // 10
        self.train: Tokens = train.tokens[:split]
        self.val: Tokens = val.tokens if val else train.tokens[split:]

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    @property
    def fingerprint(self) -> str:
        """Follows from the ids alone: not from a path, a file format or a line ending."""
        digests = " ".join(part.summary.digest for part in self._parts)
        return hashlib.sha256(digests.encode()).hexdigest()

    def check_vocabulary(self, size: int, setting: str, remedy: str) -> None:
        """Refuse ids of `size` or more, which `setting` has no room for."""
        part = max(self._parts, key=lambda part: part.summary.largest)
        if part.summary.largest >= size:
            raise UsageError(
                f"{part.name} holds the token id {part.summary.largest}, which is past the "
                f"vocabulary of {setting} (ids 0 to {size - 1}).\n{remedy}"
            )


def load_corpus(config: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """Tokenizes on first use, and maps the cache after. `tokenizer` replaces `data.tokenizer`."""
    path = None if config.path is None else Path(config.path).expanduser()
    try:
        if path and not (config.path and path.exists()):
            where = f" (looked for {path.absolute()})" if config.path else ""
            raise UsageError(f"data.path={config.path} doesn't exist{where}.")
        tokenizer = tokenizer or _named_tokenizer(config.tokenizer)
        if path is None:
            return Corpus(tokenizer, _help_topics(tokenizer))
        if path.is_file() and path.suffix.lower() in TOKEN_SUFFIXES:
            return _pretokenized([path], config, tokenizer)
        for suffix in TOKEN_SUFFIXES:
            pair = [path / f"train{suffix}", path / f"val{suffix}"]
            if all(file.is_file() for file in pair):
                return _pretokenized(pair, config, tokenizer)
        return Corpus(tokenizer, _text(path, config, tokenizer))
    except OSError as error:
        raise UsageError(f"{error.filename or path} can't be read: {error.strerror}.") from error


def _named_tokenizer(name: str) -> Tokenizer:
    try:
        return load_tokenizer(name)
    except UsageError as error:
        raise UsageError(
            f"data.tokenizer={name} can't be loaded: {error}\n"
            "data.tokenizer takes bytes, a tokenizer.json or its folder, or a hub name."
        ) from error


def _help_topics(tokenizer: Tokenizer) -> Part:
    from pydoc_data.topics import topics

    documents = [(Path(name), [topics[name]]) for name in sorted(topics)]
    tokens = np.concatenate(list(tokenize(documents, tokenizer)))
    summary = Summary(int(tokens.max()), hashlib.sha256(tokens.astype("<u4").data).hexdigest())
    return Part("Python's help topics (data.path is unset)", tokens, summary)


def _text(path: Path, config: DataConfig, tokenizer: Tokenizer) -> Part:
    files = text_files(path)
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<").str
    recipe = config.encoding, tokenizer.definition(), tokenizer.end
    entry = Entry(cache_folder(config.cache_dir), path, files, recipe)
    with entry.locked():
        if summary := entry.recall():
            return Part(str(path), map_tokens(entry.tokens, dtype), summary)
        size = sum(file.stat().st_size for file in files)
        with byte_progress(f"Tokenizing {path.name}", size) as advance:
            documents = read_documents(files, config.encoding, advance)
            entry.write_tokens(tokenize(documents, tokenizer), dtype)
        if entry.tokens.stat().st_size == 0:
            raise UsageError(f"data.path={path} is empty: it holds no text.")
        tokens = map_tokens(entry.tokens, dtype)
        entry.remember(summary := summarize(entry.tokens, tokens))
    log.info("Tokenized %s: %s tokens, cached in %s", path, f"{len(tokens):,}", entry.tokens)
    return Part(str(path), tokens, summary)


def _pretokenized(files: list[Path], config: DataConfig, tokenizer: Tokenizer) -> Corpus:
    parts = [_token_file(file, config, tokenizer) for file in files]
    needed = max(part.summary.largest for part in parts) + 1
    if isinstance(tokenizer, ByteTokenizer) and needed > tokenizer.vocab_size:
        tokenizer = IdTokenizer(needed)  # `bytes` is the default, so no tokenizer was named
    corpus = Corpus(tokenizer, *parts)
    remedy = "Name the tokenizer that made these ids, or tokenize the text again."
    brought = config.tokenizer == "bytes"  # with the weights of init_from
    setting = "the model's tokenizer" if brought else f"data.tokenizer={config.tokenizer}"
    corpus.check_vocabulary(tokenizer.vocab_size, setting, remedy)
    return corpus


def _token_file(file: Path, config: DataConfig, tokenizer: Tokenizer) -> Part:
    named = config.bin_dtype
    tokens = map_tokens(file, named or ("uint16" if tokenizer.vocab_size <= 1 << 16 else "uint32"))
    if file.suffix.lower() == ".bin" and not named:
        refuse_wider_ids(file, tokens)
    entry = Entry(cache_folder(config.cache_dir), file, [file], tokens.dtype.str)
    with entry.locked():
        if not (summary := entry.recall()):
            entry.remember(summary := summarize(file, tokens))
    return Part(str(file), tokens, summary)
