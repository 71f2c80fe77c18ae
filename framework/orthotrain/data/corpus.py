"""Tokens to train on and tokens held out, from one source or a mixture of them."""

import hashlib
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from orthotrain.data.conversations import ROWS_IN_A_FILE
from orthotrain.data.formats import place_of
from orthotrain.data.token_files import Shards, Summary, TokenFile
from orthotrain.errors import UsageError
from orthotrain.tokenizer import Tokenizer, Tokens

# A fingerprint without this is of a run that release 0.1.0 began, which read some files otherwise.
FINGERPRINT_PREFIX = "2-"


@dataclass(frozen=True)
class Conversations:
    """Tokenized conversations, end to end. A slice is some of them, and copies nothing."""

    tokens: Tokens  # of the whole part, whatever the slice
    counted: Tokens  # for each of those, 1 if the loss counts it as a target
    bounds: NDArray[np.int64]  # each conversation's first token, and then the end of the last
    places: NDArray[np.int64]  # each conversation's file and row, as one number
    files: list[Path]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, part: slice) -> "Conversations":
        first, stop, _ = part.indices(len(self))
        return replace(self, bounds=self.bounds[first : stop + 1], places=self.places[part])

    def place(self, conversation: int) -> str:
        file, row = divmod(int(self.places[conversation]), ROWS_IN_A_FILE)
        return place_of(self.files[file], row)


@dataclass(frozen=True)
class Part:
    """The tokens of some files, with what a pass over them found."""

    name: str  # for messages
    tokens: Tokens | Shards
    summary: Summary
    is_text: bool = True  # whether we tokenized it
    starts: NDArray[np.int64] | None = None  # each document's first token, under document masks
    conversations: Conversations | None = None
    layout: str = ""  # a digest of those two
    mapped: TokenFile | None = None  # the user's own file, if `tokens` is a map of one

    def source(self, name: str, weight: float, first: int = 0, stop: int | None = None) -> "Source":
        """Its tokens from `first` to `stop`, or those of its conversations if it has any."""
        if self.conversations is None:
            return Source(name, self.tokens[first:stop], weight, self.starts, first)
        chats = self.conversations[first:stop]
        tokens = self.tokens[chats.bounds[0] : chats.bounds[-1]]
        return Source(name, tokens, weight, conversations=chats)

    @property
    def size(self) -> int:
        """In the unit that `source` cuts by."""
        return len(self.tokens if self.conversations is None else self.conversations)


@dataclass(eq=False)
class Source:
    """One member of a mixture, to train on or to validate on."""

    name: str  # short, and unlike the others'
    tokens: Tokens | Shards
    weight: float  # its share is this over the sum of the weights
    starts: NDArray[np.int64] | None = None  # of documents, among all the tokens of its part
    offset: int = 0  # where among those its own tokens begin
    conversations: Conversations | None = None


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: list[Source]
    val: list[Source]  # one for each of `train`, or one for all
    parts: list[Part]  # what those were cut from
    as_released: bool = False  # read by the rules of release 0.1.0
    today: date | None = None  # what a chat template that prints the date was told

    @property
    def name(self) -> str:
        return " with ".join(part.name for part in self.parts)

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    @property
    def has_documents(self) -> bool:
        """Whether its batches carry `documents`, by `data.document_masks` or for chat data."""
        return any(part.layout for part in self.parts)

    @property
    def fingerprint(self) -> str:
        """Follows from what the model is given: not from a path, a format or a line ending."""
        marks = [part.summary.digest for part in self.parts]
        if self.as_released:
            return hashlib.sha256(" ".join(marks).encode()).hexdigest()
        marks += [str([len(one.tokens) for one in split]) for split in (self.train, self.val)]
        marks += [part.layout for part in self.parts if part.layout]
        digest = hashlib.sha256(" ".join(marks).encode()).hexdigest()
        return FINGERPRINT_PREFIX + digest + (f"@{self.today}" if self.today else "")

    def check_unchanged(self) -> None:
        """Reading the map of a file that was rewritten gives other tokens, or a bus error."""
        for part in self.parts:
            if part.mapped:
                part.mapped.check_unchanged()

    def mean_loss(self, losses: list[float]) -> float:
        """The validation losses of the sources as one, with the weights that they train with."""
        total = sum(source.weight for source in self.val)
        return sum(one.weight / total * loss for one, loss in zip(self.val, losses, strict=True))

    def check_vocabulary(self, size: int, setting: str, remedy: str) -> None:
        """Refuse ids of `size` or more, which `setting` has no room for."""
        part = max(self.parts, key=lambda part: part.summary.largest)
        if part.summary.largest >= size:
            raise UsageError(
                f"{part.summary.holder or part.name} holds the token id {part.summary.largest}, "
                f"which is past the vocabulary of {setting} (ids 0 to {size - 1}).\n{remedy}"
            )
