"""Text to token ids and back. Every kind is saved as a tokenizer.json that Transformers loads."""

import json
import re
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orthotrain.errors import UsageError
from orthotrain.extras import import_extra
from orthotrain.hub import (
    MODEL_FILES,
    SOURCE,
    Files,
    find_file,
    read_files,
    read_folder,
    read_json,
    write_json,
)

Tokens = NDArray[np.integer[Any]]
Span = tuple[int, int]  # of a text: its first character, and the one after its last
Flagged = tuple[Tokens, NDArray[np.bool_]]  # ids, and a flag for each

# Each of these can add to a tokenizer.json or overrule it, by rules that are Transformers' own.
SIDE_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# Transformers' other classes rebuild parts of the definition, and so change the tokens.
_PLAIN_CLASS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}
_USUAL_ENDS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"


class Tokenizer(ABC):
    vocab_size: int
    start: tuple[int, ...] = ()  # the ids that open a document or a prompt
    end: int | None = None  # the id that closes a document

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> list[Tokens]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    @abstractmethod
    def definition(self) -> dict[str, Any]:
        """The content of its tokenizer.json."""

    def settings(self) -> dict[str, Any]:
        """Its special tokens and chat template, as tokenizer_config.json spells them."""
        return {}

    def source_files(self) -> Files:
        """The files that Transformers loaded it from, unchanged. Empty if it had no side files."""
        return {}

    def dropped(self, text: str) -> Counter[str]:
        """The characters of `text` that get no token, not even the unknown one."""
        return Counter()

    def byte_length(self, token: int) -> int:
        """How many bytes of UTF-8 text a token stands for. It is 0 for one that isn't text."""
        return 0

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone, without `start` or `end`."""
        ids: list[int] = self.encode_batch([text])[0].tolist()
        return ids

    def encode_spans(self, texts: list[str], spans: list[list[Span]]) -> list[Flagged]:
        """The ids of each text, flagged where they hold a character of one of its spans."""
        encoded = []
        for text, own in zip(texts, spans, strict=True):
            cuts = pairwise([0, *chain(*own), len(text)])  # no token of ours crosses a cut
            pieces = self.encode_batch([text[first:stop] for first, stop in cuts])
            flags = np.repeat(np.arange(len(pieces)) % 2 == 1, [len(ids) for ids in pieces])
            encoded.append((np.concatenate(pieces), flags))
        return encoded

    def added_tokens(self) -> dict[str, int]:
        """The tokens that are matched whole, such as the special ones, with their ids."""
        return {}

    def encode_prompt(self, text: str = "") -> list[int]:
        """At least one id for a model to go on from. With no text, what precedes a document."""
        ids = [*(() if self.has_start(text) else self.start), *self.encode(text)]
        return ids or ([self.end] if self.end is not None else self.encode("\n") or [0])

    def has_start(self, text: str) -> bool:
        """Whether `text` spells out `start` itself, so that adding it would give it twice."""
        return bool(self._start_text) and text.lstrip().startswith(self._start_text)

    def has_end_between(self, before: str, after: str) -> bool:
        """Whether two documents already spell out `end` where they meet."""
        end = self._end_text
        return bool(end) and (before.rstrip().endswith(end) or after.lstrip().startswith(end))

    @cached_property
    def _start_text(self) -> str:
        return self._spelling(self.start)

    @cached_property
    def _end_text(self) -> str:
        return self._spelling(() if self.end is None else (self.end,))

    def _spelling(self, ids: tuple[int, ...]) -> str:
        """The text that gives these ids. It is empty if they can't be typed."""
        text = self.decode(ids).strip()
        return text if ids and tuple(self.encode(text)[-len(ids) :]) == ids else ""

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `ids` add to `after`, as soon as each character is whole."""
        before, pending = list(after), []  # a token's spacing can depend on the one before it
        for token in ids:
            pending.append(token)
            text = self.decode(before + pending)
            if not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[len(self.decode(before)) :]
                before, pending = pending, []
        if pending:
            yield self.decode(before + pending)[len(self.decode(before)) :]

    def save(self, folder: Path) -> None:
        """Write the files that `load_tokenizer(folder)` and `AutoTokenizer` read."""
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "tokenizer.json", self.definition())
        write_json(folder / "tokenizer_config.json", _PLAIN_CLASS | self.settings())


class ByteTokenizer(Tokenizer):
    """A token is a byte of UTF-8."""

    vocab_size = 256

    def encode_batch(self, texts: list[str]) -> list[Tokens]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        # 0xFF is never valid UTF-8, so an id past the bytes shows as a replacement character.
        return bytes(min(int(token), 0xFF) for token in ids).decode(errors="replace")

    def byte_length(self, token: int) -> int:
        return 1

    def definition(self) -> dict[str, Any]:
        # ByteLevel spells a visible Latin-1 byte as itself, and the others as U+0100 onward.
        visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        others = [byte for byte in range(256) if byte not in visible]
        vocab = {chr(byte): byte for byte in visible}
        vocab |= {chr(0x100 + index): byte for index, byte in enumerate(others)}
        flags = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        byte_level = {"type": "ByteLevel", **flags}
        return _definition({"type": "BPE", "vocab": vocab, "merges": []}, byte_level, byte_level)


class IdTokenizer(Tokenizer):
    """For pre-tokenized data whose tokenizer we weren't given: text is ids, as in "464 3290"."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size

    def encode_batch(self, texts: list[str]) -> list[Tokens]:
        return [np.array([self._id(word) for word in text.split()], np.uint32) for text in texts]

    def _id(self, word: str) -> int:
        if not (word.isdecimal() and len(word) <= 10 and int(word) < self.vocab_size):
            raise UsageError(
                "This model was trained on token ids with no data.tokenizer, so its text must be "
                f"ids from 0 to {self.vocab_size - 1} with spaces between, not {word[:40]!r}."
            )
        return int(word)

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(str(int(token)) for token in ids)

    def definition(self) -> dict[str, Any]:
        vocab = {str(token): token for token in range(self.vocab_size)}
        model = {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"}
        return _definition(model, {"type": "WhitespaceSplit"}, None)


class LibraryTokenizer(Tokenizer):
    """Any other tokenizer.json, through the `tokenizers` library."""

    def __init__(
        self, path: str | Path, definition: dict[str, Any], settings: dict[str, Any], files: Files
    ) -> None:
        library = import_extra("tokenizers", f"The tokenizer {path}")
        # A saved tokenizer may cut, pad or randomise its output, and each would spoil a corpus.
        self._definition: dict[str, Any] = definition | {"truncation": None, "padding": None}
        try:
            if definition["model"].get("dropout"):
                self._definition["model"] = definition["model"] | {"dropout": None}
            self._inner = library.Tokenizer.from_str(json.dumps(self._definition))
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"{path} is not a tokenizer.json: {error!r}.") from error
        if files and (model := definition["model"]).get("type") == "Unigram":
            # The library's JSON reader rounds the scores, which breaks ties unlike Transformers.
            scores = [tuple(entry) for entry in model["vocab"]]
            options = model.get("unk_id"), model.get("byte_fallback", False)
            self._inner.model = library.models.Unigram(scores, *options)
        self._inner.encode_special_tokens = bool(settings.get("split_special_tokens"))
        self._path, self._files = path, files
        self._lacks: dict[str, bool] = {}  # for each character that was asked about
        self.vocab_size = max(self._inner.get_vocab().values(), default=0) + 1

        self._settings = {key: x for key, x in settings.items() if x and key not in _PLAIN_CLASS}
        added = {token["content"]: token["id"] for token in definition.get("added_tokens", [])}
        self._added, named = added, self._settings.get("eos_token")
        named = named.get("content") if isinstance(named, dict) else named
        if end := next((token for token in (named, *_USUAL_ENDS) if token in added), None):
            self.end = added[end]
            if not files:  # side files say for themselves what a chat template's eos_token is
                self._settings["eos_token"] = end
        self.start = self._opening_ids()

    def _opening_ids(self) -> tuple[int, ...]:
        """What the post-processor puts before a text, such as Llama's <s>."""
        if not self._inner.num_special_tokens_to_add(False):
            return ()
        probe = self._inner.encode("a")
        return tuple(probe.ids[: [*probe.special_tokens_mask, 0].index(0)])

    def encode_batch(self, texts: list[str]) -> list[Tokens]:
        encodings = self._encodings(self._inner.encode_batch_fast, texts)
        return [np.array(encoding.ids, dtype=np.uint32) for encoding in encodings]

    def encode_spans(self, texts: list[str], spans: list[list[Span]]) -> list[Flagged]:
        encoded: list[Flagged] = []
        added = set(self._added.values())
        encodings = self._encodings(self._inner.encode_batch, texts)
        for text, encoding, own in zip(texts, encodings, spans, strict=True):
            ids, offsets = encoding.ids, encoding.offsets
            flags = np.zeros(len(ids), np.bool_)
            for start, stop in own:
                first = bisect_right(offsets, start, key=itemgetter(1))
                # A special token before the span may have swallowed the span's first spaces.
                if first < len(ids) and ids[first] in added:
                    first += bool(text[offsets[first][0] : start].strip())
                flags[first : bisect_left(offsets, stop, key=itemgetter(0))] = True
            encoded.append((np.array(ids, dtype=np.uint32), flags))
        return encoded

    def _encodings(self, encode: Callable[..., list[Any]], texts: list[str]) -> list[Any]:
        try:
            return encode(texts, add_special_tokens=False)
        except Exception as error:  # as when a word is unknown and there is no token for that
            raise UsageError(
                f"The tokenizer {self._path} can't encode the text: {error}."
            ) from error

    def added_tokens(self) -> dict[str, int]:
        return self._added

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._inner.decode([int(token) for token in ids], skip_special_tokens=False))

    def byte_length(self, token: int) -> int:
        # A decoder drops the space before a text's first token, so this measures a second one.
        once, twice = (self._inner.decode([token] * n, skip_special_tokens=True) for n in (1, 2))
        if "\N{REPLACEMENT CHARACTER}" not in once:
            return len(twice.encode()) - len(once.encode())
        # Part of a character is spelled as <0xE2>, or with one letter for each of its bytes.
        spelling = self._inner.id_to_token(token)
        if "\N{REPLACEMENT CHARACTER}" in spelling:
            return len(spelling.encode())
        return 1 if re.fullmatch(r"<0x\w\w>", spelling) else len(spelling)

    def definition(self) -> dict[str, Any]:
        return self._definition  # as it was read: the library's own copy rounds Unigram scores

    def settings(self) -> dict[str, Any]:
        return self._settings

    def source_files(self) -> Files:
        return self._files

    def dropped(self, text: str) -> Counter[str]:
        # The other kinds of model give the unknown token, or else refuse the text.
        if self._definition["model"].get("unk_token") or "merges" not in self._definition["model"]:
            return Counter()
        present = set(text)
        self._lacks |= {one: self._has_no_token(one) for one in present.difference(self._lacks)}
        if lacking := [one for one in present if self._lacks[one]]:
            text = self._any_added.sub("", text)  # these are matched whole
        return +Counter({one: text.count(one) for one in lacking})

    def _has_no_token(self, text: str) -> bool:
        """What the normalizer and the pre-tokenizer remove is meant to go, and doesn't count."""
        inner = self._inner
        if inner.normalizer:
            text = inner.normalizer.normalize_str(text)
        if inner.pre_tokenizer:
            text = "".join(word for word, _ in inner.pre_tokenizer.pre_tokenize_str(text))
        return not all(inner.model.tokenize(symbol) for symbol in text)

    @cached_property
    def _any_added(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._added)))


def load_tokenizer(name: str | Path) -> Tokenizer:
    """`bytes`, a tokenizer.json, a folder that holds one, a run, a checkpoint, or a hub name."""
    if name == "bytes":
        return ByteTokenizer()
    local = Path(name).expanduser()
    # All of a run's checkpoints have the same tokenizer.
    local = max(local.glob("checkpoints/step-*/tokenizer.json"), default=local)
    source = str(local.parent if local.is_file() else local if local.is_dir() else name)
    path = local if local.is_file() else find_file(source, "tokenizer.json")
    if path and (path.parent / "checkpoint.json").exists():
        return _from_checkpoint(path)
    side_files = read_files(source, SIDE_FILES)
    if path:
        definition = read_json(path)
        own = _own_tokenizer(definition)
        if not side_files:
            return own or LibraryTokenizer(path, definition, {}, {})
        if own and list(side_files) == ["tokenizer_config.json"]:
            config = find_file(source, "tokenizer_config.json")
            if config and read_json(config) == _PLAIN_CLASS:  # just as `save` left it
                return own
    return _through_transformers(source, path, side_files)


def _own_tokenizer(definition: dict[str, Any]) -> Tokenizer | None:
    """Bytes or bare ids, which need no library."""
    model = definition.get("model")
    size = len(model.get("vocab") or ()) if isinstance(model, dict) else 0
    candidates = ByteTokenizer(), IdTokenizer(size)
    return next((own for own in candidates if definition == own.definition()), None)


def _from_checkpoint(path: Path) -> Tokenizer:
    """Reads what `save` wrote, so a run keeps its ids whichever Transformers is installed."""
    definition, settings = read_json(path), read_json(path.with_name("tokenizer_config.json"))
    if settings == _PLAIN_CLASS and (own := _own_tokenizer(definition)):
        return own
    carried = read_folder(path.parent / SOURCE)
    files = {name: content for name, content in carried.items() if name not in MODEL_FILES}
    return LibraryTokenizer(path, definition, settings, files)


def _through_transformers(source: str, path: Path | None, side_files: Files) -> Tokenizer:
    """The tokenizer that `AutoTokenizer` builds. `path` is its tokenizer.json, if it has one."""
    lacking = f"{source} has no tokenizer.json, and no older vocabulary that Transformers reads"
    if not (path or side_files or find_file(source, "config.json")):
        raise UsageError(f"{lacking}.")
    transformers = import_extra("transformers", f"The tokenizer of {source}")
    options = {"tokenizer_file": str(path)} if path and path.name != "tokenizer.json" else {}
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(
            source, trust_remote_code=False, **options
        )
    except Exception as error:  # any of its files may be at fault, each in a way of its own
        what = f"Transformers can't load the tokenizer of {source}" if path else lacking
        raise UsageError(f"{what}: {type(error).__name__}: {str(error).strip()}") from error
    vocabulary = read_files(source, theirs.vocab_files_names.values())
    if path:
        vocabulary["tokenizer.json"] = path.read_bytes()
    if not vocabulary:  # Transformers then builds a tokenizer of special tokens alone
        raise UsageError(f"{lacking}.")
    if not hasattr(theirs, "backend_tokenizer"):
        raise UsageError(
            f"{source} has a {type(theirs).__name__}, which the tokenizers library can't run. "
            "Use a tokenizer that has a tokenizer.json."
        )

    templates, names = theirs.chat_template, []
    if isinstance(templates, dict):
        names = [f"additional_chat_templates/{name}.jinja" for name in sorted(templates)]
        templates = [{"name": name, "template": templates[name]} for name in sorted(templates)]
    settings = theirs.special_tokens_map | {
        "additional_special_tokens": [str(token) for token in theirs.extra_special_tokens],
        "split_special_tokens": theirs.split_special_tokens,
        "sanitize_control_tokens": getattr(theirs, "sanitize_control_tokens", False),
        "chat_template": templates,
    }
    definition = json.loads(theirs.backend_tokenizer.to_str())
    files = vocabulary | side_files | read_files(source, names)
    return LibraryTokenizer(source, definition, settings, files)


def _definition(
    model: dict[str, Any], pre_tokenizer: dict[str, Any], decoder: dict[str, Any] | None
) -> dict[str, Any]:
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor"))
    parts = {"pre_tokenizer": pre_tokenizer, "decoder": decoder, "model": model}
    return {"version": "1.0", "added_tokens": [], **unused, **parts}
