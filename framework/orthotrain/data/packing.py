"""Packs whole conversations into samples, with as little padding as a quick search finds.

The search sees only how many conversations have each length. It fills one sample as well as it
can, and repeats that pattern of lengths for as long as the conversations last, so its time hardly
depends on their number. It grows fast with their length, so long ones are counted in units of
several tokens. A resumed run relies on the result, which must not change between releases.
"""

from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

_BLOCK = 1 << 16  # conversations that are handled at a time
_FULL_WITHIN = 512  # the search stops once a sample's padding is at most 1/512 of it
_UNITS_IN_A_SAMPLE = 2048  # at least
_UNITS_IN_THE_MEAN = 256  # at least, so that rounding up pads a conversation by 1/512 on average


class Packing:
    """Which conversations share each sample of `length` tokens.

    `bounds` has the first token of each conversation, and then the end of the last one.
    `by_token` makes the unit one token, however long the search then takes.
    """

    def __init__(self, bounds: NDArray[np.int64], length: int, *, by_token: bool = False) -> None:
        counts = np.zeros(length + 2, np.int64)  # by length; the last counts all too long to fit
        self.longest = 0
        self.first_too_long: int | None = None
        for first in range(0, len(bounds) - 1, _BLOCK):
            sizes = np.diff(bounds[first : first + _BLOCK + 1])
            counts += np.bincount(np.minimum(sizes, length + 1), minlength=length + 2)
            if self.first_too_long is None and sizes.max() > length:
                self.first_too_long = first + int(np.argmax(sizes > length))
            self.longest = max(self.longest, int(sizes.max()))
        self.conversations, self.too_long = int(counts[:-1].sum()), int(counts[-1])
        self.tokens = int(counts[:-1] @ np.arange(length + 1))

        # From here on, lengths are in units.
        mean = self.tokens // max(self.conversations, 1)
        unit = max(1, min(length // _UNITS_IN_A_SAMPLE, mean // _UNITS_IN_THE_MEAN))
        unit = 1 if by_token else unit
        capacity = length // unit
        in_units = np.append(np.minimum(-(-np.arange(length + 1) // unit), capacity), capacity + 1)
        counts = np.bincount(in_units, counts).astype(np.int64)
        self._by_length = _sorted_by_length(bounds, in_units, counts)

        # For each pattern: its first sample's number, and that sample's indices in `_by_length`.
        self._firsts, self._members = [0], []
        unused = (np.cumsum(counts) - counts).tolist()  # the first of each length in `_by_length`
        left = {size: int(counts[size]) for size in range(capacity, 0, -1) if counts[size]}
        while left:
            pattern = _best_pattern(left, capacity)
            repeats = min(left[size] // pattern.count(size) for size in set(pattern))
            members = []
            for size in pattern:
                members.append(unused[size])
                unused[size] += repeats
                left[size] -= repeats
                if not left[size]:
                    del left[size]
            self._firsts.append(self._firsts[-1] + repeats)
            self._members.append(np.array(members))
        self.padding = 1 - self.tokens / (len(self) * length) if len(self) else 0.0

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, sample: int) -> list[int]:
        """The numbers of the conversations in a sample."""
        pattern = bisect_right(self._firsts, sample) - 1
        places = self._members[pattern] + (sample - self._firsts[pattern])
        numbers: list[int] = self._by_length[places].tolist()
        return numbers


def _sorted_by_length(
    bounds: NDArray[np.int64], in_units: NDArray[np.int64], counts: NDArray[np.int64]
) -> NDArray[np.uint32]:
    """The conversations' numbers, shortest first. A counting sort needs only 4 bytes for each."""
    order, free = np.empty(len(bounds) - 1, np.uint32), np.cumsum(counts) - counts
    for first in range(0, len(order), _BLOCK):
        sizes = in_units.take(np.diff(bounds[first : first + _BLOCK + 1]), mode="clip")
        numbers = np.argsort(sizes, kind="stable")
        sizes = sizes[numbers]
        among_equals = np.arange(len(sizes)) - np.searchsorted(sizes, sizes)
        order[free[sizes] + among_equals] = first + numbers
        free += np.bincount(sizes, minlength=len(counts))
    return order


def _best_pattern(left: dict[int, int], length: int) -> list[int]:
    """The lengths for one sample: the longest in `left`, and those that best fill the rest.

    `left` counts the unpacked conversations by length, longest first. Longer ones are tried first,
    so that the short ones remain to fill the gaps of later samples.
    """
    longest = next(iter(left))
    room = length - longest
    full, fits = max(room - length // _FULL_WITHIN, 0), (2 << room) - 1
    sums = 1  # its bit n is set if some of the sizes tried so far add up to n
    tried: list[tuple[int, int]] = []  # each size, with the sums before it
    for size, count in left.items():
        if size > room:
            continue
        if sums >> full:
            break
        for _ in range(min(count - (size == longest), room // size)):
            tried.append((size, sums))
            sums |= (sums << size) & fits
    pattern, total = [longest], sums.bit_length() - 1
    for size, before in reversed(tried):
        if not before >> total & 1:
            pattern.append(size)
            total -= size
    return pattern
