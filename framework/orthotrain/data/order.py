"""Where each training sample starts: a pure function of the seed and the sample's number.

An epoch cuts the tokens into windows from a fresh offset, and visits each window once, in an order
of its own. The order is computed and never stored, so a corpus of any size costs no memory. A
resumed run relies on it, so it uses no library's generator and must not change between releases.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

Uint64s = NDArray[np.uint64]

_ROUNDS = 6


def windows_in_epoch(tokens: int, length: int) -> int:
    """How many windows fit at any offset below `length`, with one spare token for the targets."""
    return max(1, tokens // length - 1)


def sample_starts(samples: Uint64s, *, seed: int, tokens: int, length: int) -> NDArray[np.int64]:
    """The first token of each sample. Samples are counted from 0 over the whole run."""
    windows = windows_in_epoch(tokens, length)
    epochs, places = np.divmod(samples, np.uint64(windows))
    keys = _mix(_mix(np.full_like(samples, seed)) ^ epochs)
    offsets = keys % np.uint64(tokens - windows * length)
    return (offsets + _shuffle(places, windows, keys) * np.uint64(length)).astype(np.int64)


def shuffled(samples: Uint64s, *, seed: int, count: int) -> NDArray[np.int64]:
    """Maps a run's sample numbers to indices below `count`, in a new order for each epoch."""
    epochs, places = np.divmod(samples, np.uint64(count))
    keys = _mix(_mix(np.full_like(samples, seed)) ^ epochs)
    return _shuffle(places, count, keys).astype(np.int64)


def assign_to_sources(
    first: int, count: int, weights: Sequence[float]
) -> list[tuple[NDArray[np.intp], Uint64s]]:
    """Shares the samples from `first` on among the sources of a mixture.

    It returns a pair for each source: the positions that it fills among the `count` samples, and
    the number of each in the source's own sequence. Of the run's first n samples the first source
    gives n times its share, rounded down, and the others share the rest in the same way. So the
    shares hold over any stretch of the run, and no source skips a sample of its own.
    """
    places = np.arange(count)
    numbers = places.astype(object) + first  # Python's integers, since the products can be huge
    assigned, rest = [], sum(map(Fraction, weights))
    for weight in map(Fraction, weights):
        numerator, denominator = (weight / rest if weight else weight).as_integer_ratio()
        given = numbers * numerator // denominator
        gives = (numbers + 1) * numerator // denominator > given
        assigned.append((places[gives], given[gives].astype(np.uint64)))
        places, numbers, rest = places[~gives], (numbers - given)[~gives], rest - weight
    return assigned


def source_seed(seed: int, source: int) -> int:
    """Each source's own seed. The first keeps `seed`, so it has the order it would have alone."""
    return (seed + source * 0xD1B54A32D192ED03) % 2**64


def _shuffle(places: Uint64s, count: int, keys: Uint64s) -> Uint64s:
    """For each key, a permutation of range(count).

    A Feistel network permutes the smallest square that holds the range. A value that lands past
    `count` goes through again, which leaves a permutation of the range itself.
    """
    side = np.uint64(math.isqrt(count - 1) + 1)
    places, todo = places.copy(), np.arange(len(places))
    while len(todo):
        (left, right), key = np.divmod(places[todo], side), keys[todo]
        for _ in range(_ROUNDS):
            key = _mix(key)
            left, right = right, (left + _mix(key ^ right) % side) % side
        places[todo] = left * side + right
        todo = todo[places[todo] >= count]
    return places


def _mix(x: Uint64s) -> Uint64s:
    """One step of SplitMix64, in which every input bit reaches every output bit."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
