"""Which scores dropout keeps. This is the definition, and templates/common/dropout.cuh.jinja computes the same bits.

Each score gets 16 random bits from its seed, batch, head, query and key, and is kept if they reach a threshold. One
Philox call serves a patch of four scores: queries q and q + 8 with keys k and k + 8. A thread of a tensor-core kernel
holds whole patches whether or not its scores are transposed, so neither pass exchanges bits between lanes.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Words = NDArray[np.uint64]  # each holds 32 bits

LEVELS = 1 << 16
ROUNDS = 7
_MULTIPLIER = 0xD256D193
_WEYL = 0x9E3779B9, 0xBB67AE85  # the fractions of the golden ratio and of the root of 3
_WORD = 0xFFFFFFFF


def philox(x: Words, y: Words) -> tuple[Words, Words]:
    """Returns Philox2x32 of a counter, with a key of 0. The seed moves the counter, which has twice a key's bits."""
    word = np.uint64(_WORD)
    x, y = x & word, y & word
    for index in range(ROUNDS):
        product = x * np.uint64(_MULTIPLIER)
        x, y = product >> np.uint64(32) ^ y ^ np.uint64(index * _WEYL[0] & _WORD), product & word
    return x, y


def random_bits(seed: int, batch: ArrayLike, head: ArrayLike, query: ArrayLike, key: ArrayLike) -> NDArray[np.uint16]:
    """Returns each score's 16 bits. The indices broadcast, and a query or key is counted from its sequence's first."""
    b, h, q, k = (np.asarray(index).astype(np.uint64) & _WORD for index in (batch, head, query, key))
    x, y = philox(np.asarray(int(seed) & _WORD, np.uint64), np.asarray(int(seed) >> 32 & _WORD, np.uint64))
    x, y = philox(x + b, y)
    x, y = philox(x + h * _WEYL[0] + (q & _WORD - 8), y + h * _WEYL[1] + (k & _WORD - 8))
    return (np.where(q & 8, y, x) >> 2 * (k & 8) & 0xFFFF).astype(np.uint16)


def threshold(p: float) -> int:
    """Returns the least bits that keep a score. A kernel has p in fp32."""
    return min(round(float(np.float32(p)) * LEVELS), LEVELS - 1)


def keep_scale(p: float) -> float:
    """Returns the factor of a kept probability, which is 1 / (1 - p), or 0 when p is 1."""
    kept = 1.0 - float(np.float32(p))
    return 1.0 / kept if kept else 0.0


def keep_mask(
    seed: int, p: float, batch: ArrayLike, head: ArrayLike, query: ArrayLike, key: ArrayLike
) -> NDArray[np.bool_]:
    """Returns whether each score is kept. The indices are those of `random_bits`, and `head` is the query's head."""
    return (random_bits(seed, batch, head, query, key) >= threshold(p)) & (keep_scale(p) > 0)
