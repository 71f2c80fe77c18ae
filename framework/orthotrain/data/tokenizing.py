"""Tokenizes documents of any size in bounded memory, to the ids that each would get whole.

A long document is cut only at the end of a word, and only where the text that follows leaves the
tokens before the cut as they were. Each piece is then encoded behind the text that came before
it, whose tokens are dropped, so that the tokenizer never takes a cut for the start of a text.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from orthotrain.data.cache import Arrays
from orthotrain.data.formats import DataFile, Document
from orthotrain.errors import UsageError
from orthotrain.tokenizer import ByteTokenizer, Tokenizer, Tokens

# These sizes are in characters.
PIECE = 1 << 14  # the shortest piece that is cut off a document
SPACE_SEARCH = 1 << 17  # with no space for this long, any end of a word will do as a cut
BATCH = 1 << 19  # encoded at once, on all cores
CONTEXT = 128  # at least this much on each side of a cut is encoded, to check that cut
LONGEST_WORD = 1 << 22  # the longest text that may have nowhere to cut

_WORD_END = re.compile(r"(?<=\w)\W|(?<=\S)\s")
_SPACE = re.compile(r"\s")


class TextPiece(NamedTuple):
    text: str
    overlap: int = 0  # how many of its first tokens belong to the piece before
    opens: bool = False  # whether it is the first of a document
    closing: tuple[int, ...] = ()  # ids in front of it that end the document before
    opening: tuple[int, ...] = ()  # ids in front of it that are its own document's
    is_row: bool = False  # a row is one document, but end tokens divide a text file


def _batched(items: Iterable[TextPiece]) -> Iterator[list[TextPiece]]:
    """Lists with about `BATCH` characters each, to encode at once."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += len(item.text) + CONTEXT  # an item costs something, however short
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _map_ahead(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """As `map`, but on another thread, while this one makes the next item."""
    with ThreadPoolExecutor(1) as thread:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(thread.submit(function, item))
            if len(pending) > 1:
                yield pending.popleft().result()
        yield from (one.result() for one in pending)


class DocumentEncoder:
    """Turns documents into ids, and counts in `dropped` the characters that get no token."""

    is_dated, stop_ids = False, ()  # as a `DataSource` has them

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.dropped = tokenizer, Counter[str]()
        self._line_end = tuple(tokenizer.encode("\n"))

    def blocks(self, documents: Iterable[tuple[DataFile, Document]]) -> Iterator[Arrays]:
        """The ids of all the documents, and where among them each starts, in blocks of any size."""
        position, in_turn = 0, _map_ahead if self.tokenizer.is_thread_safe else map
        for tokens, starts in in_turn(self._encode, _batched(self._pieces(documents))):
            yield {"tokens": tokens, "starts": position + starts}
            position += len(tokens)

    def _encode(self, batch: list[TextPiece]) -> tuple[Tokens, Tokens]:
        """Their ids, and where among those each document starts."""
        end, encoded = self.tokenizer.end, self.tokenizer.encode_batch([x.text for x in batch])
        as_ids = cache(partial(np.array, dtype=encoded[0].dtype))
        position, parts, starts = 0, list[Tokens](), list[int]()
        for (_, overlap, opens, closing, opening, is_row), ids in zip(batch, encoded, strict=True):
            if opens:
                starts.append(position + len(closing))
            if before := closing + opening:
                parts.append(as_ids(before))
            parts.append(own := ids[overlap:] if overlap else ids)
            position += len(before)
            if end is not None and not is_row:
                starts += (position + 1 + np.flatnonzero(own == end)).tolist()
            position += len(own)
        return np.concatenate(parts), np.array(starts, np.int64)

    def _pieces(self, documents: Iterable[tuple[DataFile, Document]]) -> Iterator[TextPiece]:
        can_cut_anywhere = isinstance(self.tokenizer, ByteTokenizer)
        before = ""  # the text of the last piece
        for file, document in documents:
            chunks, is_row = filter(None, document), bool(file.format.rows)
            pieces = zip(chunks, repeat(0)) if can_cut_anywhere else self._cut(chunks, file)
            for index, (text, overlap) in enumerate(pieces):
                if index:
                    yield TextPiece(text, overlap, is_row=is_row)
                else:
                    closing, opening = self._closing(before, text), self._opening(text)
                    yield TextPiece(text, overlap, True, closing, opening, is_row)
                before = text

    def _opening(self, text: str) -> tuple[int, ...]:
        return () if self.tokenizer.has_start(text) else self.tokenizer.start

    def _closing(self, before: str, text: str) -> tuple[int, ...]:
        """The end token or else a line end between two documents, unless they spell it out."""
        if not before or self.tokenizer.has_end_between(before, text):
            return ()
        if self.tokenizer.end is not None:
            return (self.tokenizer.end,)
        return () if before.endswith("\n") else self._line_end

    def _cut(self, chunks: Iterable[str], file: DataFile) -> Iterator[tuple[str, int]]:
        """The text and the overlap of each of a document's pieces."""
        tokenizer = self.tokenizer
        text, overlap, position = "", 0, PIECE  # the search for a cut goes on from `position`
        for chunk in chunks:
            if lost := tokenizer.dropped(chunk):
                self.dropped.update(lost)
            text, start = text + chunk, 0
            while word_end := _WORD_END.search(text, position, len(text) - 2 * CONTEXT):
                cut = word_end.start()
                position = cut + 1
                # Unigram breaks a tie by all that it read since the last space, so wait for one.
                if text[cut] != " " and cut - start < SPACE_SEARCH:
                    continue
                # Whole words where possible, since some tokenizers refuse a word they don't know.
                earliest = cut - 2 * CONTEXT
                behind = _next_space(text, earliest) if earliest > start else start
                behind = self._before_run(text, behind, start)
                ahead = _next_space(text, cut + CONTEXT)
                alone = tokenizer.encode(text[behind:cut])
                if tokenizer.encode(text[behind:ahead])[: len(alone)] == alone:
                    yield text[start:cut], overlap
                    start, overlap, position = behind, len(alone), cut + PIECE
            text, position = text[start:], max(position, len(text) - 2 * CONTEXT) - start
            if len(text) > LONGEST_WORD:
                raise UsageError(
                    f"{file} runs for more than {LONGEST_WORD:,} characters with no end of a word, "
                    "which is the limit. Break it into lines, or use data.tokenizer=bytes."
                )
        if text:
            yield text, overlap

    def _before_run(self, text: str, position: int, start: int) -> int:
        """`position`, or if a long run of one character is there, the start of the word before it.

        BPE pairs a run up from its first character, so starting inside the run gives other tokens.
        """
        character = text[position]
        if not text.startswith(character * (CONTEXT // 4), position):
            return position
        before = text[start:position].rstrip(character)
        word = before[-CONTEXT:].rstrip().split()[-1:]
        return start + (before.rfind(word[0]) if word else max(0, len(before) - 1))


def _next_space(text: str, position: int) -> int:
    space = _SPACE.search(text, position, position + CONTEXT)
    return space.start() if space else position
