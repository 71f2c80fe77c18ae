"""Reads a stored run's corpus as the release that began it did, so that it resumes exactly.

Nothing here applies to a new run, and none of it may change: these are the old guesses and faults.
"""

import hashlib

from orthotrain.data.corpus import FINGERPRINT_PREFIX, Corpus
from orthotrain.data.formats import DataFile
from orthotrain.data.reader import Reader
from orthotrain.data.tokenizing import DocumentEncoder
from orthotrain.tokenizer import ByteTokenizer, IdTokenizer, Tokenizer


def reader_for(fingerprint: str | None) -> type[Reader]:
    """The reader for a run with this corpus fingerprint. A new run has none."""
    if fingerprint is None or fingerprint.startswith(FINGERPRINT_PREFIX):
        return Reader
    return _Reader020 if fingerprint.startswith("2-") else _Reader010


class _Corpus020(Corpus):
    packs_by_token = True

    @property
    def fingerprint(self) -> str:
        return "2-" + super().fingerprint.removeprefix(FINGERPRINT_PREFIX)


class _Reader020(Reader):
    """Weighs a source by all its tokens, even those never trained on, and validates likewise."""

    release = "0.2.0"

    def check(self, corpus: Corpus) -> Corpus:
        for source in corpus.train:
            source.weight = max(len(source.tokens), 1) if source.weight is None else source.weight
        if len(corpus.val) > 1:
            for source, held_out in zip(corpus.train, corpus.val, strict=True):
                held_out.weight = source.weight
        return _Corpus020(**vars(corpus))


class _Corpus010(Corpus):
    @property
    def fingerprint(self) -> str:
        digests = " ".join(part.summary.digest for part in self.parts)
        return hashlib.sha256(digests.encode()).hexdigest()


class _Encoder010(DocumentEncoder):
    """Adds start and end tokens even to a document that has them, and ignores runs at a cut."""

    def _opening(self, text: str) -> tuple[int, ...]:
        return self.tokenizer.start

    def _closing(self, before: str, text: str) -> tuple[int, ...]:
        end = self.tokenizer.end
        return (end,) if before and end is not None else super()._closing(before, text)

    def _before_run(self, text: str, position: int, start: int) -> int:
        return position


class _Reader010(Reader):
    """Knows no chat data, and takes any ids below 256 for bytes."""

    release, encoder = "0.1.0", _Encoder010

    def claimed(self, files: list[DataFile], field: str | None) -> None:
        return None

    def tokenizer_for_ids(self, corpus: Corpus) -> Tokenizer:
        size = max(part.summary.largest + 1 for part in corpus.parts)
        return IdTokenizer(size) if size > ByteTokenizer.vocab_size else ByteTokenizer()

    def check(self, corpus: Corpus) -> Corpus:
        return _Corpus010(**vars(corpus))
