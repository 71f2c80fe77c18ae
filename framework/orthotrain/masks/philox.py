"""Philox4x32 (Salmon et al., 2011), on Python ints and on int64 NumPy arrays or tensors."""

from typing import Any

ROUNDS = 7
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
LOW_WORD = 0xFFFFFFFF


def philox(counter: tuple[Any, ...], key: tuple[Any, ...], rounds: int = ROUNDS) -> tuple[Any, ...]:
    """Four 32-bit words from a counter of four and a key of two. Arrays broadcast."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(rounds):
        first, second = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        # Only a word that is about to be multiplied needs its upper half cleared.
        c0, c1 = ((second >> 32) ^ c1 ^ k0) & LOW_WORD, second
        c2, c3 = ((first >> 32) ^ c3 ^ k1) & LOW_WORD, first
        k0, k1 = k0 + KEY_STEPS[0], k1 + KEY_STEPS[1]
    return c0, c1 & LOW_WORD, c2, c3 & LOW_WORD
