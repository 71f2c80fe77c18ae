"""What every tokenizer offers. Each is saved as a tokenizer.json that Transformers loads."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from orthotrain.files import Files, json_bytes

Tokens = NDArray[np.integer[Any]]
Span = tuple[int, int]  # a range of characters in a text, as (start, stop)
FlaggedTokens = tuple[Tokens, NDArray[np.bool_]]  # ids, and a flag for each


class Tokenizer(ABC):
    """Turns text into token ids and back. `load_tokenizer` makes one."""

    # `encode_spans` gives this no token. Within an added token's spelling, it makes that text.
    BREAK = "\ufdd0"  # Unicode sets it aside for a program's own use

    # The tokenizer_config.json that makes Transformers use a tokenizer.json as it is. Its other
    # tokenizer classes rebuild parts of the definition, which changes the ids.
    PLAIN_CONFIG: ClassVar[dict[str, Any]] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }

    vocab_size: int
    start: tuple[int, ...] = ()  # the ids that open a document or a prompt
    end: int | None = None  # the id that closes a document
    is_thread_safe = False  # if it is, a corpus is read on while `encode_batch` works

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

    def count_bytes(self, inputs: Tokens, targets: Tokens) -> int:
        """How many bytes of the text the `targets` stand for. A negative one stands for none.

        `inputs` are consecutive tokens, and each target is the token after its input.
        """
        ids, times = np.unique(targets[targets >= 0], return_counts=True)
        known = self._byte_lengths
        known |= {one: self.byte_length(one) for one in ids.tolist() if one not in known}
        return int(np.dot([known[one] for one in ids.tolist()], times))

    @cached_property
    def _byte_lengths(self) -> dict[int, int]:
        return {}

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone, without `start` or `end`."""
        ids: list[int] = self.encode_batch([text])[0].tolist()
        return ids

    def encode_spans(self, texts: list[str], spans: list[list[Span]]) -> list[FlaggedTokens]:
        """The ids of each text, flagged where they hold a character of one of its spans."""
        encoded = []
        for text, own in zip(texts, spans, strict=True):
            cuts = pairwise([0, *chain(*own), len(text)])  # so no token straddles a span's edge
            pieces = self.encode_batch([text[first:stop] for first, stop in cuts])
            flags = np.repeat(np.arange(len(pieces)) % 2 == 1, [len(ids) for ids in pieces])
            encoded.append((np.concatenate(pieces), flags))
        return encoded

    def added_tokens(self) -> dict[str, int]:
        """The tokens that are matched whole, such as the special ones, with their ids."""
        return {}

    def special_tokens(self) -> list[str]:
        """Those of the added tokens that aren't text."""
        return []

    def special_ids(self) -> dict[str, int | None]:
        """The start and end ids for a config.json, whose defaults are often ordinary tokens."""
        return {"bos_token_id": next(iter(self.start), None), "eos_token_id": self.end}

    def is_line_end(self, token: int) -> bool:
        """Whether it is the line end that stands in for a missing `end`."""
        return self.end is None and self.decode([token]) == "\n"

    def encode_prompt(self, text: str = "") -> list[int]:
        """The ids of a prompt, and never none. An empty prompt gets what precedes a document."""
        ids = [*(() if self.has_start(text) else self.start), *self.encode(text)]
        return ids or ([self.end] if self.end is not None else self.encode("\n") or [0])

    def has_start(self, text: str) -> bool:
        """Whether `text` spells out `start` itself, so that adding it would give it twice."""
        return bool(self._start_text) and text.lstrip().startswith(self._start_text)

    def has_end_between(self, before: str, after: str) -> bool:
        """Whether `before` ends with the end token's text, or `after` starts with it."""
        end = self._end_text
        return bool(end) and (before.rstrip().endswith(end) or after.lstrip().startswith(end))

    @cached_property
    def _start_text(self) -> str:
        return self._text_of(self.start)

    @cached_property
    def _end_text(self) -> str:
        return self._text_of(() if self.end is None else (self.end,))

    def _text_of(self, ids: tuple[int, ...]) -> str:
        """The text that gives these ids. It is empty if no text encodes to them."""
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
        (folder / "tokenizer.json").write_bytes(self.definition_file)
        settings = self.PLAIN_CONFIG | self.settings()
        (folder / "tokenizer_config.json").write_bytes(json_bytes(settings))

    @cached_property
    def definition_file(self) -> bytes:
        """Its tokenizer.json. Indenting a large vocabulary would take a second."""
        return json.dumps(self.definition(), ensure_ascii=False).encode()


class ChatTemplate(ABC):
    """How a conversation is put to a model."""

    @abstractmethod
    def prompt_ids(self, messages: list[dict[str, Any]]) -> list[int]:
        """The ids that ask for an answer to these messages, each a `role` and a `content`."""

    @abstractmethod
    def stop_ids(self) -> list[int]:
        """The tokens at which the model has finished its turn."""
