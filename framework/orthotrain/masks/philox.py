"""Philox4x32 (Salmon et al., 2011), on Python ints and on int64 NumPy arrays or tensors."""

from typing import Any

ROUNDS = 7
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
LOW_WORD = 0xFFFFFFFF


def philox(counter: tuple[Any, ...], key: tuple[Any, ...], rounds: int = ROUNDS) -> tuple[Any, ...]:
    """Four 32-bit words from a counter of four and a key of two. Arrays broadcast."""
    (c0, c1, c2, c3), (k0, k1) = (word & LOW_WORD for word in counter), key
    for _ in range(rounds):
        c0 *= MULTIPLIERS[0]
        c2 *= MULTIPLIERS[1]
        # c1 and c3 take the products whole: only a word about to be multiplied needs 32 clean bits.
        c0, c1, c2, c3 = _mix(c2, c1, k0), c2, _mix(c0, c3, k1), c0
        k0, k1 = k0 + KEY_STEPS[0], k1 + KEY_STEPS[1]
    return c0, c1 & LOW_WORD, c2, c3 & LOW_WORD


def _mix(product: Any, other: Any, key: Any) -> Any:
    word = (product >> 32) ^ other
    word ^= key
    word &= LOW_WORD
    return word
