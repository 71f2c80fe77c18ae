"""Tokenizes documents of any size in bounded memory, to the ids that each would get whole.

A long document is cut only at the end of a word, and only where the text that follows leaves the
tokens before the cut as they were. Each piece is then encoded behind the text that came before
it, whose tokens are dropped, so that the tokenizer never takes a cut for the start of a text.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from orthotrain.data.text import Document
from orthotrain.errors import UsageError
from orthotrain.tokenizer import ByteTokenizer, Tokenizer, Tokens

# All in characters.
PIECE = 1 << 14  # the least between two cuts
PATIENCE = 1 << 17  # the most spent looking for a space, before any end of a word will do
BATCH = 1 << 19  # encoded at once, on all cores
CONTEXT = 128  # the least that is looked at on each side of a cut; as a rule, at most twice this
LONGEST_WORD = 1 << 22  # the most with nowhere to cut

_WORD_END = re.compile(r"(?<=\w)\W|(?<=\S)\s")
_SPACE = re.compile(r"\s")


class Piece(NamedTuple):
    text: str
    overlap: int = 0  # how many of its first tokens belong to the piece before
    before: tuple[int, ...] = ()  # ids that go in front of it


def tokenize(
    documents: Iterable[tuple[Path, Document]],
    tokenizer: Tokenizer,
    *,
    dropped: Counter[str] | None = None,
    as_released: bool = False,
) -> Iterator[Tokens]:
    """The ids of all the documents, in blocks of any size.

    Characters that get no token are counted in `dropped`. A document that spells out its own start
    or end token isn't given a second one. `as_released` gives the ids of release 0.1.0, which did
    that, and which could start the context of a cut inside a run of one character.
    """
    if dropped is not None:
        documents = ((file, _counting(chunks, tokenizer, dropped)) for file, chunks in documents)
    batch, size = [], 0
    for piece in _pieces(documents, tokenizer, as_released):
        batch.append(piece)
        size += len(piece.text) + CONTEXT  # a piece costs something, however short
        if size >= BATCH:
            yield _encode(batch, tokenizer)
            batch, size = [], 0
    if batch:
        yield _encode(batch, tokenizer)


def _counting(chunks: Document, tokenizer: Tokenizer, dropped: Counter[str]) -> Document:
    for chunk in chunks:
        if lost := tokenizer.dropped(chunk):
            dropped.update(lost)
        yield chunk


def _pieces(
    documents: Iterable[tuple[Path, Document]], tokenizer: Tokenizer, as_released: bool
) -> Iterator[Piece]:
    """Documents are parted by the tokenizer's end token, or else by a line end."""
    line_end = tuple(tokenizer.encode("\n"))
    anywhere, once = isinstance(tokenizer, ByteTokenizer), not as_released

    def opening(before: str, text: str) -> tuple[int, ...]:
        start = () if once and tokenizer.has_start(text) else tokenizer.start
        if not before or (once and tokenizer.has_end_between(before, text)):
            return start
        if tokenizer.end is not None:
            return (tokenizer.end, *start)
        return start if before.endswith("\n") else line_end + start

    before = ""  # the text of the last piece
    for file, document in documents:
        chunks = filter(None, document)
        pieces = map(Piece, chunks) if anywhere else _cut(chunks, tokenizer, file, as_released)
        for index, piece in enumerate(pieces):
            yield piece if index else piece._replace(before=opening(before, piece.text))
            before = piece.text


def _cut(
    chunks: Iterable[str], tokenizer: Tokenizer, file: Path, as_released: bool
) -> Iterator[Piece]:
    text, overlap, position = "", 0, PIECE  # the search for a cut goes on from `position`
    for chunk in chunks:
        text, start = text + chunk, 0
        while word_end := _WORD_END.search(text, position, len(text) - 2 * CONTEXT):
            cut = word_end.start()
            position = cut + 1
            # Unigram breaks a tie by all that it has read since the last space, so wait for one.
            if text[cut] != " " and cut - start < PATIENCE:
                continue
            # Whole words where possible, since some tokenizers refuse a word that they don't know.
            behind = _space_from(text, cut - 2 * CONTEXT) if cut - 2 * CONTEXT > start else start
            behind = behind if as_released else _before_run(text, behind, start)
            ahead = _space_from(text, cut + CONTEXT)
            alone = tokenizer.encode(text[behind:cut])
            if tokenizer.encode(text[behind:ahead])[: len(alone)] == alone:
                yield Piece(text[start:cut], overlap)
                start, overlap, position = behind, len(alone), cut + PIECE
        text, position = text[start:], max(position, len(text) - 2 * CONTEXT) - start
        if len(text) > LONGEST_WORD:
            raise UsageError(
                f"{file} runs for more than {LONGEST_WORD:,} characters with no end of a word, "
                "which is the limit. Break it into lines, or use data.tokenizer=bytes."
            )
    if text:
        yield Piece(text, overlap)


def _space_from(text: str, position: int) -> int:
    space = _SPACE.search(text, position, position + CONTEXT)
    return space.start() if space else position


def _before_run(text: str, position: int, start: int) -> int:
    """`position`, or if a long run of one character is there, the start of the word before it.

    BPE pairs a run up from its first character, so a context that starts inside it ends otherwise.
    """
    character = text[position]
    if not text.startswith(character * (CONTEXT // 4), position):
        return position
    before = text[start:position].rstrip(character)
    word = before[-CONTEXT:].rstrip().split()[-1:]
    return start + (before.rfind(word[0]) if word else max(0, len(before) - 1))


def _encode(batch: list[Piece], tokenizer: Tokenizer) -> Tokens:
    parts: list[Tokens] = []
    for piece, ids in zip(batch, tokenizer.encode_batch([p.text for p in batch]), strict=True):
        parts += np.array(piece.before, dtype=ids.dtype), ids[piece.overlap :]
    return np.concatenate(parts)
