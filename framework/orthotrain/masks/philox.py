"""Philox4x32 (Salmon et al., 2011)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

ROUNDS = 7
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
LOW_WORD = 0xFFFFFFFF


def philox(counter: tuple[Any, ...], key: tuple[Any, ...], rounds: int = ROUNDS) -> tuple[Any, ...]:
    """Four 32-bit words, from a counter of four words and a key of two. Each may be a tensor."""
    (c0, c1, c2, c3), (k0, k1) = (word & LOW_WORD for word in counter), key
    for _ in range(rounds):
        first, second = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        # Only a word that is about to be multiplied needs its upper half cleared.
        c0, c1 = ((second >> 32) ^ c1 ^ k0) & LOW_WORD, second
        c2, c3 = ((first >> 32) ^ c3 ^ k1) & LOW_WORD, first
        k0, k1 = k0 + KEY_STEPS[0], k1 + KEY_STEPS[1]
    return c0, c1 & LOW_WORD, c2, c3 & LOW_WORD


def philox_halves(counters: NDArray[np.uint64], key: tuple[int, int]) -> NDArray[np.uint16]:
    """`philox` for (4, n) counters. It returns (n, 8) halves of words, the low half first.

    It overwrites the counters, which halves its time on a CPU.
    """
    (c0, c1, c2, c3), (k0, k1) = counters, key
    for _ in range(ROUNDS):
        c0 *= MULTIPLIERS[0]
        c2 *= MULTIPLIERS[1]
        for word, product, k in (c1, c2, k0), (c3, c0, k1):
            halves = word.view("<u4")[:-1]
            halves ^= product.view("<u4")[1:]  # reading one half along does the shift by 32
            word ^= k
            word &= LOW_WORD
        c0, c1, c2, c3 = c1, c2, c3, c0
        k0, k1 = k0 + KEY_STEPS[0], k1 + KEY_STEPS[1]
    pairs = np.empty((len(c0), 2), "<u8")
    for place, (low, high) in enumerate([(c0, c1), (c2, c3)]):
        high <<= 32
        np.bitwise_or(low, high, out=pairs[:, place])
    return pairs.view("<u2")
