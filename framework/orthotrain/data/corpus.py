"""Tokens to train on and tokens held out, from one source or a mixture of them."""

import hashlib
from dataclasses import dataclass, replace
from datetime import date
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from orthotrain.data.formats import DataFile
from orthotrain.data.token_files import Shards, Summary, TokenFile, TokenTable
from orthotrain.errors import UsageError
from orthotrain.tokenizer import Tokenizer, Tokens

FINGERPRINT_PREFIX = "3-"  # names the rules that a corpus was read by; see migration.py
ROWS_IN_A_FILE = 1 << 40  # an example's place is its file's number * ROWS_IN_A_FILE + its row's
OPENS = 2  # in `Examples.counted`, the first token of a further document within an example
# The share of a source's conversations that a default length may leave out. It is higher for
# trained weights, whose default is already their whole context, so that no better length exists.
MOST_TOO_LONG, MOST_PAST_CONTEXT = 0.01, 0.25


@dataclass(frozen=True)
class Examples:
    """A data source's examples, end to end. A slice is some of them, and copies nothing."""

    tokens: Tokens  # of all the part's examples, even in a slice
    counted: Tokens  # for each of those, 1 if the loss counts it as a target
    bounds: NDArray[np.int64]  # each example's first token, and then the end of the last
    places: NDArray[np.int64]  # each example's file and row, as one number
    files: list[DataFile]
    tensors: dict[str, NDArray[np.float32]]  # each has a value for each of `tokens`

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, part: slice) -> "Examples":
        first, stop, _ = part.indices(len(self))
        return replace(self, bounds=self.bounds[first : stop + 1], places=self.places[part])

    @property
    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.bounds)

    def place(self, example: int) -> str:
        file, row = divmod(int(self.places[example]), ROWS_IN_A_FILE)
        return self.files[file].place(row)


@dataclass(frozen=True)
class Part:
    """The tokens of files that were read together, before any of them are held out."""

    name: str  # for messages
    tokens: Tokens | Shards
    summary: Summary
    is_text: bool = True  # false if the files already held token ids
    starts: NDArray[np.int64] | None = None  # each document's first token, under document masks
    examples: Examples | None = None
    documents_digest: str = ""  # of `starts` or `examples`; empty if it has neither
    table: TokenTable | None = None  # that came with the user's token files
    mapped: TokenFile | None = None  # the user's own file, if `tokens` is a map of one
    today: date | None = None  # if its tokens depend on the date, as under some chat templates
    is_held_out: bool = False  # all of it

    def source(
        self, name: str, weight: float | None, first: int = 0, stop: int | None = None
    ) -> "Source":
        """The slice from `first` to `stop`, counted in examples, or for text in tokens."""
        if self.examples is None:
            return Source(name, self.tokens[first:stop], weight, self.starts, first)
        examples = self.examples[first:stop]
        tokens = self.tokens[examples.bounds[0] : examples.bounds[-1]]
        return Source(name, tokens, weight, examples=examples)

    @property
    def size(self) -> int:
        """The number of examples, or for text of tokens."""
        return len(self.tokens if self.examples is None else self.examples)


@dataclass(eq=False)
class Source:
    """One member of a mixture, to train on or to validate on."""

    name: str  # short, and unique within the mixture
    tokens: Tokens | Shards
    # Its share is this over the sum of the weights. None stands for the tokens that it trains on.
    weight: float | None
    starts: NDArray[np.int64] | None = None  # each document's first token, counted in its `Part`
    offset: int = 0  # where `tokens` begins in that `Part`
    examples: Examples | None = None


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: list[Source]
    val: list[Source]  # one for each of `train`, or one for all
    parts: list[Part]  # what `train` and `val` are slices of
    packs_by_token: ClassVar[bool] = False  # see `Packing`

    @property
    def name(self) -> str:
        return " with ".join(part.name for part in self.parts)

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    @property
    def has_documents(self) -> bool:
        """Whether its batches carry `documents`, by `data.document_masks` or for chat data."""
        return any(part.documents_digest for part in self.parts)

    @property
    def longest_sample(self) -> int | None:
        """The tokens in its longest conversation, held out or not. It is None for plain text."""
        examples = [part.examples for part in self.parts if part.examples]
        return max((int(one.sizes.max()) for one in examples), default=None)

    @property
    def stop_ids(self) -> list[int]:
        """Where its answers end. A line end does only if it ends those of every source."""
        taught = [set(part.summary.stop_ids) for part in self.parts if not part.is_held_out]
        shared, every = set.intersection(*taught), set.union(*taught)
        return sorted(x for x in every if x in shared or not self.tokenizer.is_line_end(x))

    @property
    def fingerprint(self) -> str:
        """A digest of the tokens and their split. Paths and file formats don't affect it."""
        marks = [part.summary.digest for part in self.parts]
        marks += [str([len(one.tokens) for one in split]) for split in (self.train, self.val)]
        marks += [part.documents_digest for part in self.parts if part.documents_digest]
        digest = hashlib.sha256(" ".join(marks).encode()).hexdigest()
        dated = next((f"@{part.today}" for part in self.parts if part.today), "")
        return FINGERPRINT_PREFIX + digest + dated

    def check_unchanged(self) -> None:
        """Stop if a mapped file was rewritten, as reading it would give wrong ids or a crash."""
        for part in self.parts:
            if part.mapped:
                part.mapped.check_unchanged()

    def mean_loss(self, losses: list[float]) -> float:
        """The mean of the sources' validation losses, which `data.weights` has no part in."""
        weights = [source.weight or 0 for source in self.val]
        return sum(x / sum(weights) * loss for x, loss in zip(weights, losses, strict=True))

    def check_default_length(self, length: int, *, is_context: bool = False) -> None:
        """Refuse a `model.sequence_length` that nobody chose, if it loses many conversations."""
        most = MOST_PAST_CONTEXT if is_context else MOST_TOO_LONG
        for part in self.parts:
            sizes = part.examples.sizes if part.examples else np.zeros(1)
            if (count := np.count_nonzero(sizes > length)) > most * len(sizes):
                raise UsageError(
                    f"{count:,} of {len(sizes):,} conversations in {part.name} are longer than the "
                    f"default of {length:,} tokens, and none is ever cut.\n"
                    f"Set model.sequence_length={self.longest_sample} to keep them all, or "
                    f"model.sequence_length={length} to leave those out."
                )

    def check_vocabulary(self, size: int, setting: str, remedy: str) -> None:
        """Refuse ids of `size` or more, which `setting` has no room for."""
        part = max(self.parts, key=lambda part: part.summary.largest)
        if part.summary.largest >= size:
            raise UsageError(
                f"{part.summary.largest_in or part.name} holds the token id "
                f"{part.summary.largest}, which is past the vocabulary of {setting} "
                f"(ids 0 to {size - 1}).\n{remedy}"
            )
