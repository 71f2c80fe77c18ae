"""Text to token ids and back. Every kind is saved as a tokenizer.json that Transformers loads."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orthotrain.errors import UsageError
from orthotrain.hub import find_file, import_extra, read_json, write_json

Tokens = NDArray[np.integer[Any]]

# What we carry over from a tokenizer_config.json. The rest describes a Python class.
_KEPT_SETTINGS = "bos_token", "eos_token", "unk_token", "pad_token", "chat_template"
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

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone, without `start` or `end`."""
        ids: list[int] = self.encode_batch([text])[0].tolist()
        return ids

    def encode_prompt(self, text: str = "") -> list[int]:
        """At least one id for a model to go on from. With no text, what precedes a document."""
        ids = [*self.start, *self.encode(text)]
        return ids or ([self.end] if self.end is not None else self.encode("\n") or [0])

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
        # Transformers' other classes rebuild parts of the definition, and so change the tokens.
        plain = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "tokenizer.json", self.definition())
        write_json(folder / "tokenizer_config.json", plain | self.settings())


class ByteTokenizer(Tokenizer):
    """A token is a byte of UTF-8."""

    vocab_size = 256

    def encode_batch(self, texts: list[str]) -> list[Tokens]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        # 0xFF is never valid UTF-8, so an id past the bytes shows as a replacement character.
        return bytes(min(int(token), 0xFF) for token in ids).decode(errors="replace")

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

    def __init__(self, path: Path, definition: dict[str, Any], settings: dict[str, Any]) -> None:
        library = import_extra("tokenizers", f"The tokenizer {path}")
        # A saved tokenizer may cut, pad or randomise its output, and each would spoil a corpus.
        self._definition = definition | {"truncation": None, "padding": None}
        try:
            if definition["model"].get("dropout"):
                self._definition["model"] = definition["model"] | {"dropout": None}
            self._inner = library.Tokenizer.from_str(json.dumps(self._definition))
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"{path} is not a tokenizer.json: {error!r}.") from error
        self._path = path
        self.vocab_size = max(self._inner.get_vocab().values(), default=0) + 1

        self._settings = {key: settings[key] for key in _KEPT_SETTINGS if settings.get(key)}
        added = {token["content"]: token["id"] for token in definition.get("added_tokens", [])}
        named = self._settings.get("eos_token")
        named = named.get("content") if isinstance(named, dict) else named
        if end := next((token for token in (named, *_USUAL_ENDS) if token in added), None):
            self.end, self._settings["eos_token"] = added[end], end
        self.start = self._opening_ids()

    def _opening_ids(self) -> tuple[int, ...]:
        """What the post-processor puts before a text, such as Llama's <s>."""
        if not self._inner.num_special_tokens_to_add(False):
            return ()
        probe = self._inner.encode("a")
        return tuple(probe.ids[: [*probe.special_tokens_mask, 0].index(0)])

    def encode_batch(self, texts: list[str]) -> list[Tokens]:
        try:
            encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # as when a word is unknown and there is no token for that
            raise UsageError(
                f"The tokenizer {self._path} can't encode the text: {error}."
            ) from error
        return [np.array(encoding.ids, dtype=np.uint32) for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._inner.decode([int(token) for token in ids], skip_special_tokens=False))

    def definition(self) -> dict[str, Any]:
        return self._definition  # as it was read: the library's own copy rounds Unigram scores

    def settings(self) -> dict[str, Any]:
        return self._settings


def load_tokenizer(name: str | Path) -> Tokenizer:
    """`bytes`, a tokenizer.json, a folder that holds one, or a hub name."""
    if name == "bytes":
        return ByteTokenizer()
    local = Path(name).expanduser()
    path = local if local.is_file() else find_file(str(name), "tokenizer.json")
    if path is None:
        raise UsageError(
            f"{name} has no tokenizer.json. Transformers writes one from older formats: "
            "AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
        )
    definition = read_json(path)
    model = definition.get("model")
    size = len(model.get("vocab") or ()) if isinstance(model, dict) else 0
    for own in ByteTokenizer(), IdTokenizer(size):  # these need no library
        if definition == own.definition():
            return own
    source = str(path.parent if local.is_file() else name)
    return LibraryTokenizer(path, definition, _read_settings(source))


def _read_settings(source: str) -> dict[str, Any]:
    path = find_file(source, "tokenizer_config.json")
    settings = read_json(path) if path else {}
    if path and "chat_template" not in settings:
        template = find_file(source, "chat_template.jinja")
        settings["chat_template"] = template and template.read_text(encoding="utf-8")
    return settings


def _definition(
    model: dict[str, Any], pre_tokenizer: dict[str, Any], decoder: dict[str, Any] | None
) -> dict[str, Any]:
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor"))
    parts = {"pre_tokenizer": pre_tokenizer, "decoder": decoder, "model": model}
    return {"version": "1.0", "added_tokens": [], **unused, **parts}
