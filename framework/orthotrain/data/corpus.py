"""Tokens to train on and tokens held out, from one source or a mixture of them."""

import hashlib
from dataclasses import dataclass

from orthotrain.data.token_files import Shards, Summary
from orthotrain.errors import UsageError
from orthotrain.tokenizer import Tokenizer, Tokens

# A fingerprint without this is of a run that release 0.1.0 began, which read some files otherwise.
FINGERPRINT_PREFIX = "2-"


@dataclass(frozen=True)
class Part:
    """The tokens of some files, with what a pass over them found."""

    name: str  # for messages
    tokens: Tokens | Shards
    summary: Summary
    is_text: bool = True  # whether we tokenized it


@dataclass
class Source:
    """One member of a mixture, to train on or to validate on."""

    name: str  # short, and unlike the others'
    tokens: Tokens | Shards
    weight: float  # its share is this over the sum of the weights


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: list[Source]
    val: list[Source]  # one for each of `train`, or one for all
    parts: list[Part]  # what those were cut from
    as_released: bool = False  # read by the rules of release 0.1.0

    @property
    def name(self) -> str:
        return " with ".join(part.name for part in self.parts)

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    @property
    def fingerprint(self) -> str:
        """Follows from the ids alone: not from a path, a file format or a line ending."""
        marks = [part.summary.digest for part in self.parts]
        if self.as_released:
            return hashlib.sha256(" ".join(marks).encode()).hexdigest()
        marks += [str([len(one.tokens) for one in split]) for split in (self.train, self.val)]
        return FINGERPRINT_PREFIX + hashlib.sha256(" ".join(marks).encode()).hexdigest()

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
