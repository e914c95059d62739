"""Rounds, flushes and saturates floating-point results."""

import numpy as np

from flashgen.emulator.dtypes import BF16, F16, F32, F64, UNSIGNED, Type, Vector

MODES = ("rn", "rz", "rm", "rp")
_SMALLEST_NORMAL = {F16: 2.0**-14, BF16: 2.0**-126, F32: 2.0**-126, F64: 2.0**-1022}


def round_to(exact: Vector, dtype: Type, mode: str) -> Vector:
    nearest = exact.astype(dtype, copy=False)
    if mode == "rn":
        return nearest
    value = nearest.astype(F64)
    too_far = np.abs(value) > np.abs(exact)
    too_near = np.abs(value) < np.abs(exact)
    outward = np.zeros(exact.shape, bool) if mode == "rz" else np.signbit(exact) == (mode == "rm")
    # Below the sign, a float's bits count its magnitude.
    bits: Vector = nearest.view(UNSIGNED[dtype.itemsize]) + (too_near & outward) - (too_far & ~outward)
    return bits.view(dtype)


def sticky_sum(a: Vector, b: Vector) -> Vector:
    """Returns a float64 sum rounded to odd, so that rounding it again to a narrower type is correct."""
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    nudge = (np.abs(error) > 0) & (total.view(UNSIGNED[8]) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)


def flush(x: Vector) -> Vector:
    """Flushes subnormals to a zero of the same sign."""
    flushed: Vector = x * (np.abs(x) >= _SMALLEST_NORMAL[x.dtype])
    return flushed


def saturate(x: Vector) -> Vector:
    """Clamps to [0, 1], and turns NaN into 0."""
    zero, one = x.dtype.type(0), x.dtype.type(1)
    saturated: Vector = np.where(x > zero, np.minimum(x, one), zero)
    return saturated
