"""The two ways to cut a source into samples: windows of text, and packs of conversations.

Each fills rows of three arrays, which become a `Batch`'s tokens, targets and documents.
"""

import logging
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from orthotrain.batch import IGNORED_TARGET
from orthotrain.data.corpus import Conversations, Source
from orthotrain.data.order import Uint64s, sample_starts, shuffled
from orthotrain.data.packing import Packing
from orthotrain.errors import UsageError

log = logging.getLogger(__name__)

Row = NDArray[np.int64]


class Windows:
    """A sample is consecutive tokens of the source. Its id is the position of the first."""

    def __init__(self, source: Source, length: int) -> None:
        self.source, self.length = source, length
        tokens = source.tokens
        # A plain array is sliced several times faster than a map of the same memory.
        self.tokens = np.asarray(tokens) if isinstance(tokens, np.memmap) else tokens

    def choose(self, numbers: Uint64s, seed: int) -> Row:
        """Sample ids, given their `numbers` in the order that the run reads this source."""
        return sample_starts(numbers, seed=seed, tokens=len(self.tokens), length=self.length)

    def held_out(self, max_tokens: int | None) -> Iterator[tuple[int, int]]:
        """Samples to validate on, each with its number of positions."""
        length, last = self.length, len(self.tokens) - 1  # also the number of targets
        budget = last if max_tokens is None else min(last, max_tokens)
        available, used = -(-last // length), -(-budget // length)
        for window in range(used):
            start = window * available // used * length
            yield start, min(length, budget - window * length, last - start)

    def fill(self, sample: int, tokens: Row, targets: Row, documents: Row | None) -> None:
        ids = np.asarray(self.tokens[sample : sample + len(tokens) + 1])
        tokens[:], targets[:] = ids[:-1], ids[1:]
        if documents is not None and (starts := self.source.starts) is not None:
            first = self.source.offset + sample
            low, high = starts.searchsorted((first + 1, first + len(tokens))).tolist()
            for number, start in enumerate(starts[low:high].tolist(), start=1):
                documents[start - first :] = number


class Packs:
    """A sample is some whole conversations and then padding. Its id is its index in the packing."""

    def __init__(self, chats: Conversations, length: int, name: str, *, required: bool) -> None:
        self.chats, self.tokens, self.length = chats, chats.tokens, length
        self.packing = packing = Packing(chats.bounds, length)
        if packing.first_too_long is not None:
            report = (
                f"{packing.too_long:,} of {len(chats):,} conversations in {name} are longer than "
                f"model.sequence_length={length}, and are left out, since none is ever cut. The "
                f"first is at {chats.place(packing.first_too_long)}.\n"
                f"To keep them all, set model.sequence_length={packing.longest}."
            )
            if required and not len(packing):
                raise UsageError(report)
            log.warning("%s", report)
        log.info(
            "Packed %s conversations of %s into %s samples, with %.1f%% padding.",
            *(f"{packing.conversations:,}", name, f"{len(packing):,}", 100 * packing.padding),
        )

    def choose(self, numbers: Uint64s, seed: int) -> Row:
        return shuffled(numbers, seed=seed, count=len(self.packing))

    def held_out(self, max_tokens: int | None) -> Iterator[tuple[int, int]]:
        available = len(self.packing)
        used = available if max_tokens is None else min(available, -(-max_tokens // self.length))
        return ((index * available // used, self.length) for index in range(used))

    def fill(self, sample: int, tokens: Row, targets: Row, documents: Row | None) -> None:
        """Positions after the last conversation keep their padding, as a document of its own."""
        assert documents is not None
        chats, first = self.chats, 0
        for number, conversation in enumerate(self.packing[sample], start=1):
            start, stop = chats.bounds[conversation : conversation + 2].tolist()
            last = first + stop - start - 1
            tokens[first : last + 1] = chats.tokens[start:stop]
            counted = chats.counted[start + 1 : stop]
            targets[first:last] = np.where(counted, tokens[first + 1 : last + 1], IGNORED_TARGET)
            first = last + 1
            documents[first:] = number
