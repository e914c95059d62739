"""How a real tensor core adds."""

import numpy as np

F32 = np.float32


def chopped(x, largest, bits):
    """Toward zero, keeping `bits` places from the leading one of `largest`."""
    step = np.ldexp(1.0, np.frexp(largest)[1] - bits)
    return np.trunc(x / step) * step


def tensor_core_product(a, b, total, depth):
    """total + a @ b. Each `depth` products and the total are cut to 25 bits of the largest, and their sum to 24."""
    a, b, total = (x.astype(np.float64) for x in (a, b, total))
    for at in range(0, a.shape[1], depth):
        terms = np.concatenate([total[None], a.T[at : at + depth, :, None] * b[at : at + depth, None]])
        total = chopped(terms, np.abs(terms).max(axis=0), 25).sum(axis=0)
        total = chopped(total, total, 24)
    return total.astype(F32)
