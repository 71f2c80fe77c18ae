"""The two tokenizers that need no library: bytes, and token ids written as numbers."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from orthotrain.errors import UsageError
from orthotrain.tokenizer.base import Tokenizer, Tokens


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

    def __init__(self, vocab_size: int, characters: str = "") -> None:
        self.vocab_size = vocab_size
        self.characters = characters  # that the ids stand for, if they came with nanoGPT's table

    def settings(self) -> dict[str, Any]:
        return {"characters": self.characters} if self.characters else {}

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


def builtin_tokenizer(
    definition: dict[str, Any], settings: dict[str, Any] | None = None
) -> Tokenizer | None:
    """The byte or id tokenizer whose `save` wrote this definition and any settings, or None."""
    model = definition.get("model")
    is_words = isinstance(model, dict) and model.get("type") == "WordLevel"
    size = len(model.get("vocab") or ()) if model and is_words else 0
    for own in ByteTokenizer(), IdTokenizer(size, str((settings or {}).get("characters", ""))):
        if definition == own.definition() and settings in (None, own.PLAIN_CONFIG | own.settings()):
            return own
    return None


def _definition(
    model: dict[str, Any], pre_tokenizer: dict[str, Any], decoder: dict[str, Any] | None
) -> dict[str, Any]:
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor"))
    parts = {"pre_tokenizer": pre_tokenizer, "decoder": decoder, "model": model}
    return {"version": "1.0", "added_tokens": [], **unused, **parts}
