"""Models the accumulation of FP8 tensor cores on Ada and Hopper, which keeps 14 bits.

The products of one step and the accumulator are aligned to the largest exponent among them. Each is cut to 13 bits
below that exponent before they are added, and the sum is cut to 14 bits. The emulator's README has the sources.
"""

import numpy as np

from flashgen.emulator.dtypes import F32, U32, Vector

_FRACTION_BITS = 13
_KEPT_BITS = np.uint32(2**32 - 2 ** (23 - _FRACTION_BITS))  # masks the 14 significant bits of a float32
_EXPONENT_BITS = np.uint32(0x7F800000)
_TERMS_AT_ONCE = 2**17  # so that they stay in the CPU's cache

# The largest of 32 terms 64^e can be read from their sum, so one matrix product finds each largest exponent.
# Both tables go by a float32's exponent field. A subnormal of e4m3 has the exponent -6, and a zero has none.
_EXPONENTS = np.arange(256) - 127
_POWER_OF_64 = np.where(_EXPONENTS == -127, 0, 64.0 ** _EXPONENTS.clip(-6, 8)).astype(F32)
_POWER_OF_2 = np.where(_EXPONENTS == -127, 2.0**-114, 2.0 ** (_EXPONENTS // 6)).astype(F32)


def _exponent_field(x: Vector) -> Vector:
    return (x.view(U32) >> 23).astype(np.uint8)


def fp8_sums(a: Vector, b: Vector, c: Vector) -> Vector:
    """Returns A B + C in one step, as float32. Each operand is a stack of matrices, and K is at most 32."""
    a, b, c = (x.astype(F32, copy=False) for x in (a, b, c))
    powers = _POWER_OF_64.take(_exponent_field(a)) @ _POWER_OF_64.take(_exponent_field(b))
    largest = np.maximum(_POWER_OF_2.take(_exponent_field(powers)), (c.view(U32) & _EXPONENT_BITS).view(F32))
    scale = 2**_FRACTION_BITS / np.minimum(largest, 2.0**127)  # an infinite accumulator stays so

    # Scaled and cut, every term is a whole number below 2^15, and float32 adds them exactly.
    total: Vector = np.trunc(c * scale)
    columns, rows = (np.ascontiguousarray(x) for x in (a.transpose(0, 2, 1), b))
    count = max(_TERMS_AT_ONCE // (a[0].size * b.shape[2]), 1)
    for first in range(0, len(a), count):
        part = slice(first, first + count)
        terms = np.einsum("gkm,gkn->gkmn", columns[part], rows[part])
        terms *= scale[part, None]
        total[part] += np.trunc(terms, out=terms).sum(axis=1)
    total /= scale
    bits = total.view(U32)
    bits &= _KEPT_BITS
    return total
